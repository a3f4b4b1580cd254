"""Generates a Kubernetes cluster from a seed, and writes it as kubectl would.

Each pod goes to the emptiest of a few nodes that suit it, much as kube-scheduler would place it by default.
"""

import hashlib
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

Json = dict[str, Any]
ZONE, HOSTNAME, POOL, GPU = (
    "topology.kubernetes.io/zone",
    "kubernetes.io/hostname",
    "example.com/pool",
    "nvidia.com/gpu",
)
ZONES = ("eu-west-1a", "eu-west-1b", "eu-west-1c")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
WHEN = "2026-03-01T09:00:00Z"
NAMESPACES = 300
USUAL_TAIL = 0.8


class Pool(NamedTuple):
    name: str
    share: float
    cores: int
    memory_gib: int
    gpus: int = 0
    is_tainted: bool = False


POOLS = (
    Pool("general", 0.40, 16, 64),
    Pool("small", 0.20, 8, 32),
    Pool("compute", 0.15, 32, 64),
    Pool("memory", 0.10, 16, 128),
    Pool("spot", 0.11, 32, 128, is_tainted=True),
    Pool("gpu", 0.04, 48, 384, gpus=4, is_tainted=True),
)
# name: milli-cores, MiB, host port, and the one pool that it keeps to
DAEMONS = {
    "kube-proxy": (100, 0, 0, ""),
    "cni": (50, 128, 0, ""),
    "logs": (100, 256, 0, ""),
    "node-exporter": (20, 64, 9100, ""),
    "device-plugin": (50, 64, 0, "gpu"),
}


@dataclass
class Node:
    name: str
    pool: Pool
    zone: str
    free: list[int]  # milli-cores, MiB, GPUs, pods


@dataclass
class Workload:
    name: str
    namespace: str
    kind: str
    replicas: int
    asks: tuple[int, int, int]  # milli-cores, MiB, GPUs
    pool: str = ""
    has_sidecar: bool = False
    is_apart: bool = False
    port: int = 0
    spec: Json = field(default_factory=dict)


def write_cluster(path: Path, nodes: int, pods: int, seed: int, tail: float = USUAL_TAIL) -> None:
    """Write the cluster. `tail` is the Pareto index of workload sizes: a higher one gives more, smaller workloads."""
    with path.open("wb") as file:
        file.write(b'{\n    "apiVersion": "v1",\n    "items": [')
        for at, item in enumerate(_items(random.Random(seed), nodes, pods, tail)):
            text = b"\n" + msgspec.json.format(msgspec.json.encode(item, order="sorted"), indent=4)
            file.write(b"," * bool(at) + text.replace(b"\n", b"\n        "))
        file.write(b'\n    ],\n    "kind": "List",\n    "metadata": {\n        "resourceVersion": ""\n    }\n}\n')


def _items(rng: random.Random, node_count: int, pod_count: int, tail: float) -> Iterator[Json]:
    nodes = []
    for number, pool in enumerate(rng.choices(POOLS, [each.share for each in POOLS], k=node_count)):
        room = [pool.cores * 1000 - 110, pool.memory_gib * 960 - rng.choice((0, 0, 8)), pool.gpus, 110]
        nodes.append(node := Node(f"ip-10-0-{number // 250}-{number % 250}.internal", pool, rng.choice(ZONES), room))
        yield _node(node, is_ready=rng.random() > 0.002, is_cordoned=rng.random() < 0.005)
    yield from itertools.islice(itertools.chain(_daemon_pods(nodes), _other_pods(rng, nodes, tail)), pod_count)


def _daemon_pods(nodes: list[Node]) -> Iterator[Json]:
    for name, (cpu, memory, port, pool) in DAEMONS.items():
        for number, node in enumerate(each for each in nodes if pool in ("", each.pool.name)):
            pin = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node.name]}]}
            spec = {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [pin]}}}, "priority": 2_000_001_000}
            spec["tolerations"] = [{"operator": "Exists"}]
            work = Workload(name, "kube-system", "DaemonSet", 1, (cpu, memory, 0), port=port, spec=spec)
            _take(node, work)
            yield _pod(work, number, node, "Running")


def _other_pods(rng: random.Random, nodes: list[Node], tail: float) -> Iterator[Json]:
    choices = {
        (pool, zone): [
            each
            for each in nodes
            if (each.pool.name == pool if pool else not each.pool.is_tainted) and zone in ("", each.zone)
        ]
        for pool in ("", *(each.name for each in POOLS))
        for zone in ("", *ZONES)
    }
    for work in (_workload(rng, number, len(nodes), tail) for number in itertools.count()):
        used: set[str] = set()
        for index in range(work.replicas):
            if work.kind == "Job" and rng.random() < 0.15:
                yield _pod(work, index, rng.choice(nodes), "Succeeded")
                continue
            suited = choices[work.pool, ZONES[index % 3] if "topologySpreadConstraints" in work.spec else ""]
            tried = (each for each in rng.sample(suited, min(len(suited), 12)) if each.name not in used)
            roomy = (each for each in tried if all(map(int.__ge__, each.free, _total(work))))
            if node := max(roomy, key=lambda each: each.free[0] / each.pool.cores, default=None):
                _take(node, work)
                used |= {node.name} if work.is_apart else set()
            yield _pod(work, index, node, "Running" if node else "Pending")


def _total(work: Workload) -> tuple[int, ...]:
    cpu, memory, gpus = work.asks
    return cpu + 100 * work.has_sidecar, memory + 128 * work.has_sidecar, gpus, 1


def _take(node: Node, work: Workload) -> None:
    node.free = [free - amount for free, amount in zip(node.free, _total(work), strict=True)]


def _workload(rng: random.Random, number: int, nodes: int, tail: float) -> Workload:
    kind = rng.choices(("Deployment", "StatefulSet", "Job"), (75, 10, 15))[0] if number else "Deployment"
    replicas = min(int(rng.paretovariate(tail)), max(nodes // 5, 1))
    cpu = rng.choices((0, 50, 100, 200, 250, 500, 750, 1000, 2000, 4000, 7000), (4, 8, 18, 12, 14, 18, 4, 12, 6, 3, 1))[
        0
    ]
    memory = 64 * max(round(cpu * rng.lognormvariate(1.0, 0.7) / 64), 1) if cpu else 0
    namespace = f"team-{int(NAMESPACES * rng.random() ** 2) if number else 0}"
    work = Workload(f"app-{number}", namespace, kind, replicas, (cpu, min(memory, 28 * 1024), 0))
    work.has_sidecar = kind == "Deployment" and rng.random() < 0.3
    work.spec["priority"] = rng.choices((-10, 0, 1000, 100_000), (5, 70, 20, 5))[0]
    if rng.random() < 0.012:
        gpus = rng.choice((1, 1, 1, 2, 4))
        work.pool, work.asks, work.replicas = "gpu", (8000 * gpus, 49_152 * gpus, gpus), min(replicas, 16)
    elif rng.random() < (0.7 if kind == "Job" else 0.25):
        work.pool = "spot" if kind == "Job" else rng.choice(("general", "general", "compute", "memory", "spot"))
    if kind != "Job":
        _add_spread(rng, work)
    if work.pool and rng.random() < 0.5:
        work.spec["nodeSelector"] = {POOL: work.pool}
    elif work.pool:
        term = {"matchExpressions": [{"key": POOL, "operator": "In", "values": [work.pool]}]}
        work.spec.setdefault("affinity", {})["nodeAffinity"] = {REQUIRED: {"nodeSelectorTerms": [term]}}
    work.spec["tolerations"] = [
        {"effect": "NoExecute", "key": f"node.kubernetes.io/{each}", "operator": "Exists", "tolerationSeconds": 300}
        for each in ("not-ready", "unreachable")
    ] + [{"effect": "NoSchedule", "key": POOL, "value": work.pool}] * (work.pool in ("spot", "gpu"))
    return work


def _add_spread(rng: random.Random, work: Workload) -> None:
    own = {"labelSelector": {"matchLabels": {"app.kubernetes.io/name": work.name}}}
    if (draw := rng.random()) < (0.5 if work.kind == "StatefulSet" else 0.08) and work.replicas <= 300:
        work.is_apart = True
        work.spec["affinity"] = {"podAntiAffinity": {REQUIRED: [own | {"topologyKey": HOSTNAME}]}}
    elif draw > 0.85:
        term = {"podAffinityTerm": own | {"topologyKey": HOSTNAME}, "weight": 100}
        work.spec["affinity"] = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [term]}}
    if rng.random() < 0.2:
        otherwise = rng.choice(("DoNotSchedule", "ScheduleAnyway"))
        work.spec["topologySpreadConstraints"] = [
            own | {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": otherwise}
        ]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _conditions(**statuses: bool) -> list[Json]:
    return [
        {"lastProbeTime": None, "lastTransitionTime": WHEN, "status": str(holds), "type": name}
        for name, holds in statuses.items()
    ]


def _node(node: Node, *, is_ready: bool, is_cordoned: bool) -> Json:
    pool, (cpu, memory, gpus, pods) = node.pool, node.free
    allocatable = {"cpu": f"{cpu}m", "memory": f"{memory * 1024}Ki", "ephemeral-storage": "95491281146"}
    allocatable |= {"hugepages-2Mi": "0", "pods": str(pods)} | ({GPU: str(gpus)} if gpus else {})
    labels = {HOSTNAME: node.name, ZONE: node.zone, POOL: pool.name, "topology.kubernetes.io/region": "eu-west-1"}
    labels |= {
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "node.kubernetes.io/instance-type": pool.name,
    }
    taints = [{"effect": "NoSchedule", "key": POOL, "value": pool.name}] * pool.is_tainted
    images = [
        {
            "names": [f"registry.example.com/app-{n}@sha256:{_digest(n)}", f"registry.example.com/app-{n}:1"],
            "sizeBytes": n,
        }
        for n in range(10**8, 10**8 + 25)
    ]
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"creationTimestamp": WHEN, "labels": labels, "name": node.name, "uid": _digest(node.name)[:36]},
        "spec": {"taints": taints} | ({"unschedulable": True} if is_cordoned else {}),
        "status": {
            "allocatable": allocatable,
            "capacity": allocatable | {"cpu": str(pool.cores), "memory": f"{pool.memory_gib}Gi"},
            "conditions": _conditions(MemoryPressure=False, DiskPressure=False, PIDPressure=False, Ready=is_ready),
            "images": images,
        },
    }


def _container(name: str, asks: tuple[int, int, int], port: int, variables: int) -> Json:
    cpu, memory, gpus = asks
    limits = ({"memory": f"{memory}Mi"} if memory else {}) | ({GPU: str(gpus)} if gpus else {})
    return {
        "env": [{"name": f"SETTING_{n}", "value": f"{name}-value-{n}"} for n in range(variables)],
        "image": f"registry.example.com/{name}:1.0",
        "imagePullPolicy": "IfNotPresent",
        "name": name,
        "ports": [{"containerPort": port or 8080, "protocol": "TCP"} | ({"hostPort": port} if port else {})],
        "readinessProbe": {"failureThreshold": 3, "httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 10},
        "resources": {"limits": limits, "requests": limits | {"cpu": f"{cpu}m"}} if cpu else {},
        "terminationMessagePath": "/dev/termination-log",
        "volumeMounts": [
            {"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": "api", "readOnly": True}
        ],
    }


def _pod(work: Workload, index: int, node: Node | None, phase: str) -> Json:
    revision, unique = _digest(work.name)[:10], _digest(work.name, index)
    kind, owner = ("ReplicaSet", f"{work.name}-{revision}") if work.kind == "Deployment" else (work.kind, work.name)
    name = f"{owner}-{index if kind == 'StatefulSet' else unique[:8]}"
    labels = {"app.kubernetes.io/name": work.name, "app.kubernetes.io/part-of": work.namespace}
    labels |= {"statefulset.kubernetes.io/pod-name": name} if kind == "StatefulSet" else {"pod-template-hash": revision}
    containers = [_container(work.name, work.asks, work.port, 6)]
    containers += [_container("proxy", (100, 128, 0), 0, 4)] * work.has_sidecar
    token = {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}
    volumes: list[Json] = [{"name": "api", "projected": {"defaultMode": 420, "sources": [token]}}]
    volumes += [{"name": "data", "persistentVolumeClaim": {"claimName": f"data-{name}"}}] * (kind == "StatefulSet")
    spec = {"containers": containers, "dnsPolicy": "ClusterFirst", "volumes": volumes, "serviceAccountName": "default"}
    spec |= {"restartPolicy": "Never" if kind == "Job" else "Always", "schedulerName": "default-scheduler"}
    states = [
        {"containerID": f"containerd://{unique}", "image": each["image"], "imageID": f"{each['image']}@sha256:{unique}"}
        | {"name": each["name"], "ready": True, "restartCount": 0, "state": {"running": {"startedAt": WHEN}}}
        for each in containers
    ]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "annotations": {"checksum/config": _digest(owner), "prometheus.io/scrape": "true"},
            "creationTimestamp": WHEN,
            "generateName": f"{owner}-",
            "labels": labels,
            "name": name,
            "namespace": work.namespace,
            "ownerReferences": [{"apiVersion": "apps/v1", "controller": True, "kind": kind, "name": owner}],
            "uid": unique[:36],
        },
        "spec": spec | work.spec | ({"nodeName": node.name} if node else {}),
        "status": {
            "conditions": _conditions(Initialized=True, Ready=True, ContainersReady=True, PodScheduled=bool(node)),
            "containerStatuses": states if node else [],
            "phase": phase,
            "qosClass": "Burstable",
        },
    }
