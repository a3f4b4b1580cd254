"""Measures start-up with and without a large image cached, and which machine the scheduler picks. It needs root."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

from packhorse.client import TaskStatus
from tests.rigs.container_cell import ContainerCell


def _start(container_cell: ContainerCell, name: str, image: str, **fields: object) -> tuple[float, TaskStatus]:
    began_s = time.perf_counter()
    container_cell.client.submit({"name": name, "image": image, "command": ["sleep", "600"]} | fields)
    while (task := container_cell.client.status(name).tasks[0]).state != "running":
        if task.failures:
            raise SystemExit(task.reason)
        time.sleep(0.01)
    took_s = time.perf_counter() - began_s
    container_cell.stop(name)
    return took_s, task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=500, help="MiB of incompressible data in the image")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    for kind in ("docker", "podman"):
        times: dict[str, list[tuple[float, float]]] = {"cold": [], "warm": [], "new top layer": []}
        picked_warm = 0
        with (
            tempfile.TemporaryDirectory() as directory,
            ContainerCell(Path(directory), {"a": kind, "b": kind}) as container_cell,
        ):
            for turn in range(options.rounds):
                home, weights = "ab"[turn % 2], {"/weights": os.urandom(options.mib << 20)}
                image, newer = (
                    container_cell.registry.push(f"model-{turn}:{n}", files=[weights, {"/app": b"%d" % n}]).name
                    for n in (1, 2)
                )
                there = {"constraints": f"machine == {home}"}
                for case, name, fields in (
                    ("cold", image, there),
                    ("warm", image, {}),
                    ("new top layer", newer, there),
                ):
                    took_s, task = _start(container_cell, f"{case[:3]}-{turn}", name, **fields)
                    times[case].append((took_s, task.startup.pull_s if task.startup else 0.0))
                    picked_warm += case == "warm" and task.machine == home
        for case, rows in times.items():
            total_s, pull_s = map(statistics.median, zip(*rows, strict=True))
            print(f"{kind:7} {case:14} submit to running {total_s:6.2f} s, of which pulling {pull_s:5.2f} s")
        print(f"{kind:7} the scheduler picked the warm machine {picked_warm} times of {options.rounds}")


if __name__ == "__main__":
    main()
