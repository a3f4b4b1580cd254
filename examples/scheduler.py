"""A scheduler of one's own. It puts each task where power is cheapest, and packs the machines there.

Give machines a label such as price=0.12, and jobs `scheduler: thrifty`. A job with the label max_price waits rather
than pay more. Then:

    packhorse token create thrifty --role scheduler --whole-cell --out thrifty.toml
    PACKHORSE_CONFIG=thrifty.toml python examples/scheduler.py
"""

import math

from packhorse.client import Client
from packhorse.scheduling import Candidate, Draft, Scheduler


def price(machine: Candidate) -> float:
    return float(machine.attributes.get("price", 1))


def thrifty(draft: Draft) -> None:
    most = float(draft.labels.get("max_price", math.inf))
    for task in draft.tasks:
        machines = draft.candidates()  # those that the task fits, with the tasks before it counted
        if not machines:
            return
        best = min(machines, key=lambda machine: (price(machine), machine.free.cpu_milli))
        if price(best) > most:
            if task == draft.tasks[0]:
                draft.decline(f"the lowest price is {price(best):g}, and its max_price is {most:g}")
            return
        draft.place(task, best, cost=price(best))


if __name__ == "__main__":
    with Client.from_environment() as cell:
        Scheduler(cell, "thrifty", thrifty).run()
