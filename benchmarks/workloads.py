"""The cells and jobs that the placement benchmarks use, as users would describe them."""

import random
from typing import Any

from packhorse.model.machine import MachineSpec
from packhorse.model.quantities import GIB, TIB

Document = dict[str, Any]

JOB_SIZE = 100


def uniform_machines(count: int) -> list[MachineSpec]:
    """Describe the nodes that kube-scheduler is measured on: 32 cores and 128 GiB, in three zones."""
    return [
        MachineSpec(name=f"n{at}", cpu_milli=32_000, memory_bytes=128 * GIB, zone=f"z{at % 3}") for at in range(count)
    ]


def own_shapes(tasks: int) -> list[tuple[int, int]]:
    """Generate distinct sizes, in thousandths of a core and MiB, around the size of the plain task."""
    rng = random.Random(1)
    return [(500 + each % 1000, 2048 + each // 1000) for each in rng.sample(range(1000 * 4096), tasks)]


def peer_jobs(scenario: str, tasks: int) -> list[Document]:
    """Describe the same work as the kube-scheduler scenario of that name, or `services` with every default."""
    if scenario == "own shapes":
        return [
            {"name": f"j{at}", "kind": "batch", "command": "x", "resources": {"cpu": f"{cpu}m", "memory": f"{mib}Mi"}}
            for at, (cpu, mib) in enumerate(own_shapes(tasks))
        ]
    if scenario == "preempt":
        return quarters("j", tasks, "production")
    job: Document = {"command": "x", "replicas": JOB_SIZE, "resources": {"cpu": 1, "memory": "4Gi"}}
    if scenario == "plain":
        job["kind"] = "batch"
    elif scenario == "spread":
        job["spread"] = {"host": "require", "max_skew": {"zone": 1}}
    return [job | {"name": f"j{at}"} for at in range(tasks // JOB_SIZE)]


def quarters(prefix: str, tasks: int, priority: str) -> list[Document]:
    """Describe batch jobs whose tasks each take a quarter of a uniform machine."""
    job = {"kind": "batch", "command": "x", "replicas": JOB_SIZE, "resources": {"cpu": 8, "memory": "32Gi"}}
    return [job | {"name": f"{prefix}{at}", "priority": priority} for at in range(tasks // JOB_SIZE)]


def mixed_machines(count: int) -> list[MachineSpec]:
    """Describe five kinds of machine, two with GPUs, in racks of 40 over three zones."""
    kinds = [(32, 128, 0, "")] * 3 + [(64, 256, 0, "")] * 3 + [(96, 768, 0, "")] * 2
    kinds += [(96, 384, 8, "A100"), (64, 256, 4, "T4")]
    rng = random.Random(2)
    racks = [rng.choice(kinds) for _ in range(count // 40 + 1)]
    return [
        MachineSpec(
            name=f"n{at}",
            cpu_milli=cores * 1000,
            memory_bytes=gib * GIB,
            disk_bytes=2 * TIB,
            gpus=gpus,
            gpu_model=model,
            zone=f"z{at // 40 % 3}",
            rack=f"r{at // 40}",
            labels={"disk": "ssd" if at % 4 else "hdd"},
        )
        for at in range(count)
        for cores, gib, gpus, model in [racks[at // 40]]
    ]


def mixed_jobs(tasks: int) -> list[Document]:
    """Describe services, batch jobs and GPU jobs of 1 to 1,000 tasks, some with constraints.

    The services have the default spread and a port.
    """
    rng, jobs = random.Random(3), list[Document]()
    while tasks:
        kind = rng.choices(["service", "batch", "gpu"], [45, 45, 10])[0]
        replicas = min(tasks, round((64 if kind == "gpu" else 1000) ** rng.random()))
        cores = rng.choice([0.1, 0.25, 0.5, 1, 1, 2, 2, 4])
        resources: Document = {"cpu": cores, "memory": f"{round(cores * rng.choice([1, 2, 4, 8]) * 1024)}Mi"}
        job: Document = {"name": f"j{len(jobs)}", "command": "x", "replicas": replicas, "resources": resources}
        job["kind"], job["ports"] = ("service", {"http": {}}) if kind == "service" else ("batch", {})
        if kind == "gpu":
            resources["gpu"] = rng.choice([0.25, 0.5, 1, 1, 2])
        if rng.random() < 0.2:
            job["constraints"] = [rng.choice(["disk == ssd", "zone in (z0, z1)"])]
        jobs.append(job)
        tasks -= replicas
    return jobs
