"""Chooses the attempts to evict when a machine runs short of memory or disk."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.quantities import MIB, format_size, round_size_down
from packhorse.supervisor.local_assignment import LocalAssignment

_NOT_WORTH_IT_BYTES = 16 * MIB


class HostShortfall(NamedTuple):
    """How far the host's free memory and disk are below their minimums, whether tasks or other programs use them."""

    memory_bytes: int = 0
    disk_bytes: int = 0


NO_SHORTFALL = HostShortfall()


class ShortageVictim(NamedTuple):
    """An attempt to evict. `for_excess` is set if it uses more than its share."""

    assignment: LocalAssignment
    reason: str
    for_excess: bool


class ResourceUse(NamedTuple):
    """How much of one resource an attempt uses, and how much it is entitled to."""

    assignment: LocalAssignment
    used_bytes: int
    own_bytes: int  # its share: its request, or its charge if that is more

    @property
    def over_bytes(self) -> int:
        return max(self.used_bytes - self.own_bytes, 0)

    @property
    def evictable_for_host(self) -> bool:
        template = self.assignment.template
        return bool(self.over_bytes) or (template.priority < PRODUCTION_PRIORITY and template.can_move)


def evictions(
    resource: str, uses: list[ResourceUse], offered_bytes: int, shortfall_bytes: int
) -> Iterator[ShortageVictim]:
    """Yield the attempts to evict, until use is within what the machine offers and the host's shortfall is covered.

    Tasks that are over their share go first, then tasks that can move, and then the lowest priorities. Declared
    production has paid for its whole request, so it never goes because its neighbours share memory. Among equals, a
    task that shares memory goes first. Then the newest goes, because it borrowed the room and has the least to lose.

    Another program may have caused the host's shortfall. So that shortfall never evicts a task that is within its share
    and is production or cannot move. Nor does it evict a task whose eviction would make little difference.
    """
    evicted_bytes = sum(each.used_bytes for each in uses if each.assignment.eviction_reason)
    over_offer = sum(each.used_bytes for each in uses) - evicted_bytes - offered_bytes
    shortfall_bytes -= evicted_bytes
    if max(over_offer, shortfall_bytes) <= 0:
        return
    staying = [each for each in uses if each.used_bytes and not each.assignment.eviction_reason]
    curable = sum(each.used_bytes for each in staying if each.evictable_for_host) >= shortfall_bytes
    for use in sorted(staying, key=partial(_eviction_order, resource)):
        helps_host = use.evictable_for_host and (curable or 10 * use.used_bytes >= shortfall_bytes)
        short_bytes = max(over_offer, shortfall_bytes if helps_host else 0)
        if short_bytes > 0 and use.used_bytes >= min(short_bytes, _NOT_WORTH_IT_BYTES, offered_bytes // 100):
            over_offer = over_offer - use.used_bytes
            shortfall_bytes = shortfall_bytes - use.used_bytes
            yield ShortageVictim(use.assignment, _reason(resource, use), bool(use.over_bytes))


def _eviction_order(resource: str, use: ResourceUse) -> tuple[int, ...]:
    template = use.assignment.template
    within_request = resource != "memory" or use.used_bytes <= template.resources.memory_bytes
    stays = not (use.over_bytes or template.can_move)
    has_firm_memory = resource == "memory" and not use.over_bytes and template.priority >= PRODUCTION_PRIORITY
    return (
        not use.over_bytes,
        stays,
        has_firm_memory and (template.declared or stays),
        template.priority,
        has_firm_memory and not template.shares_memory,
        -use.over_bytes,
        within_request,
        -use.assignment.id,
    )


def _reason(resource: str, use: ResourceUse) -> str:
    used = format_size(round_size_down(use.used_bytes))
    if use.over_bytes:
        return f"its machine ran short of {resource}, and it used {used}, over its {format_size(use.own_bytes)}"
    return f"its machine ran short of {resource}, and it was the next in line to go (it used {used})"
