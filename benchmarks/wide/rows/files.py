"""Rows for reading job files and the files of other systems, and for the simulator. Most need no master."""

import json
from pathlib import Path
from string import Template

from benchmarks.wide import inputs
from benchmarks.wide.cell import Cell
from benchmarks.wide.interfaces import Call, post
from benchmarks.wide.layouts import BARE
from benchmarks.wide.row import Action, Actions, row
from packhorse.client import check_files, import_files

_JOBS = 50

_KUBERNETES = """---
apiVersion: apps/v1
kind: Deployment
metadata: {name: $name}
spec:
  replicas: $replicas
  selector: {matchLabels: {app: $name}}
  template:
    metadata: {labels: {app: $name}}
    spec:
      containers:
        - name: main
          image: $name:1
          ports: [{containerPort: 8080}]
          resources: {requests: {cpu: ${cpu}m, memory: ${mib}Mi}}
---
apiVersion: v1
kind: Service
metadata: {name: $name}
spec: {selector: {app: $name}, ports: [{port: 80, targetPort: 8080}]}
"""
_COMPOSE = """  $name:
    image: $name:1
    environment: {THREADS: "$replicas"}
    deploy: {replicas: $replicas, resources: {limits: {memory: ${mib}M}}}
"""
_NOMAD = """job "$name" {
  group "$name" {
    count = $replicas
    task "main" {
      driver = "docker"
      config { image = "$name:1" }
      resources {
        cpu    = $cpu
        memory = $mib
      }
    }
  }
}
"""
_ECS = """{"family": "$name", "containerDefinitions": [
  {"name": "main", "image": "$name:1", "cpu": $cpu, "memory": $mib, "portMappings": [{"containerPort": 8080}]}
]}
"""


def _apps(cell: Cell, template: str, count: int) -> list[str]:
    draw = cell.rng.randrange
    return [
        Template(template).substitute(name=f"app-{at}", replicas=draw(1, 9), cpu=draw(100, 900), mib=draw(64, 2048))
        for at in range(count)
    ]


def _import(paths: list[Path], count: int) -> Action:
    call = Call(["import", *paths], lambda _: import_files(*paths).jobs)
    return Action(call, shows=[f"app-{at}" for at in range(count)])


@row("check job files", _JOBS, "jobs", BARE)
def check(cell: Cell, count: int) -> Actions:
    [path] = cell.job_files(jobs := inputs.mixed(cell.rng, count))
    call = Call(["check", path], lambda _: check_files(path), post("/v1/check", {"text": path.read_text()}))
    yield Action(call, shows=inputs.names_of(jobs))


@row("import Kubernetes manifests", _JOBS, "jobs", BARE)
def kubernetes(cell: Cell, count: int) -> Actions:
    yield _import([cell.write("".join(_apps(cell, _KUBERNETES, count)), ".yaml")], count)


@row("import a Compose file", _JOBS, "jobs", BARE)
def compose(cell: Cell, count: int) -> Actions:
    yield _import([cell.write("services:\n" + "".join(_apps(cell, _COMPOSE, count)), ".yaml")], count)


@row("import Nomad jobs", _JOBS, "jobs", BARE)
def nomad(cell: Cell, count: int) -> Actions:
    yield _import([cell.write(each, ".nomad") for each in _apps(cell, _NOMAD, count)], count)


@row("import ECS task definitions", _JOBS, "jobs", BARE)
def ecs(cell: Cell, count: int) -> Actions:
    yield _import([cell.write(each, ".json") for each in _apps(cell, _ECS, count)], count)


@row("simulate a scenario", 10, "machines", BARE, through=("cli",))
def simulate(cell: Cell, machines: int) -> Actions:
    jobs = inputs.services(cell.rng, machines)
    scenario = {
        "until": "1m",
        "machines": [{"name": "m", "count": machines, "cpu": 32, "memory": "128Gi"}],
        "events": [*({"at": "0s", "run": job} for job in jobs), {"at": "50s", "expect": "settled"}],
    }
    yield Action(Call(["sim", "run", cell.write(json.dumps(scenario), ".json")]), shows=inputs.names_of(jobs))
