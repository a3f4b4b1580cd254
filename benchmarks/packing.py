"""The GPU packing experiment of Weng et al. (USENIX ATC 2023), on the files of Alibaba's 2023 GPU cluster trace.

A task list is shuffled, and then drawn from at random, until it has asked for 130% of the cell's GPUs. The
figure is the share of the GPUs that is allocated when 100% has arrived, and at the end.
"""

import argparse
import itertools
import multiprocessing
import random
from pathlib import Path
from statistics import mean

from benchmarks import rig
from packhorse.formats.trace import read_machines, read_tasks
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.sim.experiments.pack import PackingRun

LOADS = (1.0, 1.3)


def allocated_percent(machines_file: Path, tasks_file: Path, policy: str, seed: int) -> list[float]:
    machines, tasks = read_machines(machines_file), read_tasks(tasks_file)
    rng, capacity = random.Random(seed), sum(machine.gpus for machine in machines) * WHOLE_GPU_MILLI
    rng.shuffle(tasks)
    arrivals = itertools.chain(tasks, (rng.choice(tasks) for _ in itertools.count()))
    packing, asked, found = PackingRun(machines, Settings(policy=policy), Policies(), seed), 0, []
    for load in LOADS:
        while asked < load * capacity:
            task = next(arrivals)
            asked += task.resources.gpu_milli
            packing.place(task)
        found.append(packing.summary().allocated_percent["gpu"])
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("machines", type=Path, help="openb_node_list_gpu_node.csv")
    parser.add_argument("lists", type=Path, nargs="+", help="openb_pod_list_*.csv")
    parser.add_argument("--policy", default=Settings().policy_name)
    parser.add_argument("--seeds", type=int, default=10)
    asked = parser.parse_args()
    rows = []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for each in asked.lists:
            trials = pool.starmap(
                allocated_percent, [(asked.machines, each, asked.policy, seed) for seed in range(asked.seeds)]
            )
            rows.append(
                (each.stem.removeprefix("openb_pod_list_"), *(f"{mean(at):.2f}" for at in zip(*trials, strict=True)))
            )
    rig.print_table(("List", *(f"At {load:.0%}" for load in LOADS)), rows)


if __name__ == "__main__":
    main()
