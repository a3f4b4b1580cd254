"""Measures what a long queue costs a master that has nothing else to do."""

import argparse
import time

from benchmarks import rig, workloads
from benchmarks.fake_cell import fake_cell
from benchmarks.workloads import Document

_JOBS_AT_ONCE = 2000


def backlogs(tasks: int) -> dict[str, tuple[list[Document], Document]]:
    """Build each backlog, with its namespace's settings. The cell is full of batch work, so no job can start."""
    job: Document = {"kind": "batch", "command": "x"}
    shapes = [{"cpu": f"{cpu}m", "memory": f"{mib}Mi"} for cpu, mib in workloads.own_shapes(tasks)]
    own_shapes = [job | {"name": f"j{at}", "resources": each} for at, each in enumerate(shapes)]
    queuing = [job | {"name": f"j{at}", "over_quota": "queue"} for at in range(tasks)]
    return {
        "jobs of 100": (workloads.quarters("j", tasks, "batch"), {}),
        "jobs of 100 that a spent budget holds up": (
            workloads.quarters("j", tasks, "production"),
            {"preemption_budget": "1%"},
        ),
        "jobs of one task, each of its own shape": (own_shapes, {}),
        "jobs of one task, queued for quota": (queuing, {"quota": {"batch": {"tasks": 1}}}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=1000)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=30)
    asked = parser.parse_args()
    rows = []
    for name, (jobs, settings) in ({"none": ([], {})} | backlogs(asked.tasks)).items():
        with fake_cell(asked.machines) as cell:
            cell.fill(4 * asked.machines)
            cell.client.change_namespace("default", settings)
            for at in range(0, len(jobs), _JOBS_AT_ONCE):
                cell.client.submit(*jobs[at : at + _JOBS_AT_ONCE])
            cell.wait_for_tasks(pending=asked.tasks if jobs else 0)
            cell.wait_for_rest()
            cpu_s = cell.cpu_s()
            time.sleep(asked.seconds)
            rows.append((name, f"{100 * (cell.cpu_s() - cpu_s) / asked.seconds:.1f}%"))
    print(rig.hardware())
    rig.print_table((f"Queue of {asked.tasks:,} tasks", "Of one core"), rows)


if __name__ == "__main__":
    main()
