"""The SDK for writing your own scheduler or framework.

The names that this module exports are public. The modules inside the package are private. For example:

    def emptiest(draft: Draft) -> None:
        for task in draft.tasks:
            if machines := draft.candidates():
                draft.place(task, max(machines, key=lambda machine: machine.free.memory_bytes))

    Scheduler(Client.from_environment(), "emptiest", emptiest).run()
"""

from packhorse.scheduling._draft import Candidate, Draft
from packhorse.scheduling._framework import Framework, Offer
from packhorse.scheduling._scheduler import Scheduler

__all__ = ["Candidate", "Draft", "Framework", "Offer", "Scheduler"]
