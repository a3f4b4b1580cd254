"""Measures the time and peak memory of `sim compact --snapshot` and `what-if --snapshot` on a generated cluster."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import rig
from benchmarks.made_up_cluster import USUAL_TAIL, write_cluster

QUESTIONS = {
    "compact": ("sim", "compact"),
    "what-if": ("what-if",),
    "lose": ("what-if", "--lose", "zone == eu-west-1a"),
    "fit": ("what-if", "--fit-job", "app-0", "-n", "team-0"),
    "buy": ("what-if", "--lose", "zone == eu-west-1a", "--buy"),
}


def measure(arguments: tuple[str, ...], file: Path, log: Path) -> list[str]:
    others, began_s = rig.OtherLoad(), time.monotonic()
    with log.open("wb") as output:
        child = subprocess.Popen([rig.PACKHORSE, *arguments, "--snapshot", file], stdout=output)
        _, status, used = os.wait4(child.pid, 0)
    wall_s, child.returncode = time.monotonic() - began_s, os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise rig.RigError(f"{' '.join(arguments)} exited with {child.returncode}")
    print(*(line[:200] for line in log.read_text().splitlines()[-20:]), sep="\n", file=sys.stderr)
    figures = wall_s, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, others.cores()
    return [" ".join(arguments), *map(rig.figure, figures)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--pods", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tail", type=float, default=USUAL_TAIL, help="higher makes more and smaller workloads")
    parser.add_argument("--ask", nargs="*", choices=QUESTIONS, default=["compact", "what-if"])
    parser.add_argument("--file", type=Path, help="keep the cluster here, and use it if it is there")
    asked = parser.parse_args()
    with rig.scratch() as home:
        if not (file := asked.file or home / "cluster.json").exists():
            write_cluster(file, asked.nodes, asked.pods, asked.seed, asked.tail)
        rows = [measure(QUESTIONS[each], file, home / "output") for each in asked.ask]
        print(f"{file.stat().st_size / 2**20:,.0f} MiB of JSON; {rig.hardware()}")
    rig.print_table(("Command", "Wall, s", "CPU, s", "Peak, MiB", "Other load, cores"), rows)


if __name__ == "__main__":
    main()
