"""Models the resources that a fake machine's attempts use, and how they share its CPU."""

import math
from dataclasses import dataclass

from packhorse.formats.scenario.events import Behaviour
from packhorse.supervisor.local_assignment import LocalAssignment
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.throttle import share_out, weight_milli


@dataclass(slots=True)
class AttemptUsage:
    """The resource use of one attempt. `used_s` and `denied_s` are in core-seconds."""

    attempt: int
    wants_milli: float = 0.0  # its demand, capped by its own limit
    may_milli: float = 0.0  # its demand, also capped by the agent's throttle
    gets_milli: float = 0.0
    weight: float = 1.0
    memory_bytes: int = 0
    disk_bytes: int = 0
    used_s: float = 0.0
    denied_s: float = 0.0


class FakeKernel:
    """Shares a machine's CPU among its attempts by weight, and accumulates what each used and was denied."""

    def __init__(self, cpu_milli: int) -> None:
        self._cpu_milli, self._as_of_s = cpu_milli, 0.0
        self._accounts: dict[int, AttemptUsage] = {}

    def put(self, assignment: LocalAssignment, behaviour: Behaviour, now_s: float) -> AttemptUsage:
        """Add an attempt that has started, or update one whose behaviour or CPU settings have changed."""
        self.advance(now_s)
        account = self._accounts.setdefault(assignment.id, AttemptUsage(assignment.progress.attempt))
        template = assignment.template
        cpu_milli = template.resources.cpu_milli if behaviour.cpu_milli is None else behaviour.cpu_milli
        account.wants_milli = min(cpu_milli, template.limits.cpu_milli or math.inf)
        account.may_milli = min(account.wants_milli, assignment.cpu_ceiling_milli or math.inf)
        account.weight, account.disk_bytes = max(weight_milli(template), 1e-3), behaviour.disk_bytes
        account.memory_bytes = (
            template.resources.memory_bytes if behaviour.memory_bytes is None else behaviour.memory_bytes
        )
        self._share()
        return account

    def remove(self, assignment: int, now_s: float) -> None:
        self.advance(now_s)
        del self._accounts[assignment]
        self._share()

    def readings(self, now_s: float) -> list[Reading]:
        self.advance(now_s)
        return [
            Reading(assignment, each.attempt, each.used_s, each.memory_bytes, each.disk_bytes, waited_s=each.denied_s)
            for assignment, each in self._accounts.items()
        ]

    def advance(self, now_s: float) -> None:
        seconds, self._as_of_s = now_s - self._as_of_s, now_s
        for each in self._accounts.values() if seconds else ():
            each.used_s += seconds * each.gets_milli / 1000
            each.denied_s += seconds * (each.wants_milli - each.gets_milli) / 1000

    def _share(self) -> None:
        accounts = self._accounts.values()
        shares = [each.may_milli for each in accounts]
        if sum(shares) > self._cpu_milli:
            shares = share_out(self._cpu_milli, shares, [each.weight for each in accounts])
        for each, share in zip(accounts, shares, strict=True):
            each.gets_milli = share
