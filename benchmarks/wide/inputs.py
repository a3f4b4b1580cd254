"""Generates jobs of varied shapes.

Amounts are random, but kinds and numbers of tasks go round in a cycle. So ten times the jobs is ten times the work,
and a row's growth does not depend on the luck of the draw.
"""

import itertools
import random
from collections.abc import Iterable
from typing import Any

from benchmarks.workloads import Document

MACHINE_CORES, MACHINE_GIB, MACHINE_GPUS = 32, 128, 4

_REPLICAS = (1, 3, 2, 12, 1, 5, 2, 18, 2, 4)  # five on average
_NO_DELAY = {"stop_delay": "0s"}  # the default would only add seconds of waiting to each step of a rollout


def resources(rng: random.Random) -> Document:
    """Draw a request so small that a hundred such tasks fit on one machine."""
    return {"cpu": f"{rng.randrange(50, 300, 10)}m", "memory": f"{rng.randrange(64, 1024, 32)}Mi"}


def batch(rng: random.Random, name: str, replicas: int = 1, **fields: Any) -> Document:
    """Describe a batch job. On fake agents, its tasks run until they are stopped."""
    job = {"name": name, "kind": "batch", "replicas": replicas, "command": ["work", f"--part={rng.getrandbits(32)}"]}
    return job | {"resources": resources(rng)} | fields


def service(rng: random.Random, name: str, replicas: int = 1, **fields: Any) -> Document:
    env = {f"SETTING_{at}": f"{rng.getrandbits(64):x}" for at in range(rng.randint(1, 6))}
    job = {"name": name, "replicas": replicas, "command": ["serve"], "env": env, "ports": {"http": {}}}
    return job | {"resources": resources(rng)} | _NO_DELAY | fields


def system(rng: random.Random, name: str, **fields: Any) -> Document:
    return {"name": name, "kind": "system", "command": ["collect"], "resources": resources(rng)} | _NO_DELAY | fields


def services(rng: random.Random, count: int, prefix: str = "service", **fields: Any) -> list[Document]:
    sizes = zip(range(count), itertools.cycle(_REPLICAS))
    return [service(rng, f"{prefix}-{at}", replicas, **fields) for at, replicas in sizes]


def mixed(rng: random.Random, count: int, prefix: str = "job") -> list[Document]:
    """Describe services and batch jobs of five tasks on average. Some have rules, and some use part of a GPU."""
    jobs = []
    for at, replicas in zip(range(count), itertools.cycle(_REPLICAS)):
        job = (batch if at % 3 == 2 else service)(rng, f"{prefix}-{at}", replicas)
        if at % 7 == 3:
            job["constraints"] = [f"zone != z{rng.randrange(3)}"]
        if at % 7 == 5:
            job["preferences"] = [f"zone == z{rng.randrange(3)}"]
        if at % 10 == 8:
            job["resources"]["gpu"] = rng.choice((0.25, 0.5))
        jobs.append(job)
    return jobs


def quarters(rng: random.Random, name: str, replicas: int, **fields: Any) -> Document:
    """Describe a batch job whose tasks each take a quarter of a machine."""
    share = {"cpu": MACHINE_CORES / 4, "memory": f"{MACHINE_GIB // 4}Gi"}
    return batch(rng, name, replicas, resources=share, **fields)


def tasks_of(jobs: Iterable[Document]) -> int:
    return sum(job["replicas"] for job in jobs)


def names_of(jobs: Iterable[Document]) -> list[str]:
    return [job["name"] for job in jobs]
