"""Says whether the cell meets its compliance goals, and why not."""

from collections import Counter

from packhorse.cell.cell import Cell
from packhorse.model.instants import as_datetime
from packhorse.model.quantities import count
from packhorse.model.sizing import DAY_S, HISTORY_DAYS
from packhorse.model.usage import Miss, MissCause, meets_goal
from packhorse.wire import api

_CAUSES = {
    MissCause.TOO_LARGE: "one task of {} wanted more than its machine has",
    MissCause.OVER_REQUEST: "{} wanted more than its request, and was not sized by its use",
    MissCause.GROWTH: "{} wanted more than at that hour in the week before",
    MissCause.COINCIDENCE: "the usual peaks of {} and its neighbours came together",
}
_REMEDIES = {
    MissCause.TOO_LARGE: "Give it a limit, more replicas or a larger machine.",
    MissCause.OVER_REQUEST: "Raise its request, or give it a limit.",
}


def compliance(cell: Cell) -> api.CellCompliance:
    """Return the compliance for CPU and for memory, over the days of history that are kept."""
    counted = cell.compliance.counted(cell.now_s)
    return api.CellCompliance(
        cpu=_status(cell, 0, counted.measured, counted.cpu_short),
        memory=_status(cell, 1, counted.measured, counted.memory_short),
    )


def _status(cell: Cell, at: int, intervals: int, short: int) -> api.ComplianceStatus:
    goal, since = cell.settings.goals_percent[at], cell.wall_time(cell.now_s) - HISTORY_DAYS * DAY_S
    misses = [each for each in cell.compliance.misses if each.resource == ("cpu", "memory")[at] and each.at > since]
    met = meets_goal(goal, intervals, short)
    return api.ComplianceStatus(
        goal_percent=goal,
        achieved_percent=100 * (1 - short / intervals) if intervals else None,
        intervals=intervals,
        intervals_short=short,
        met=met,
        reason="" if met or not misses else _reason(cell, misses),
        headroom_percent=round(100 * cell.columns.headroom[at]),
        misses=[
            api.MissedInterval(
                at=as_datetime(each.at),
                machine=each.machine,
                namespace=each.job.namespace,
                job=each.job.name,
                cause=each.cause.value,
                reason=_CAUSES[each.cause].format(each.job),
            )
            for each in reversed(misses)
        ],
    )


def _reason(cell: Cell, misses: list[Miss]) -> str:
    """Name the commonest cause of the latest misses, with the job that had most part in it, and say what to do."""
    ((cause, times),) = Counter(each.cause for each in misses).most_common(1)
    alike = [each for each in misses if each.cause is cause]
    ((job, _),) = Counter(each.job for each in alike).most_common(1)
    culprit = f"{job} or another job" if any(each.job != job for each in alike) else job
    if cause in _REMEDIES:
        remedy = _REMEDIES[cause]
    elif not cell.settings.moves_tasks:
        remedy = "Nothing was moved, as the master runs with `--rebalance-every never`."
    elif not alike[-1].could_move:
        remedy = f"No task on {alike[-1].machine} may be moved; see the job field `movable`."
    else:
        remedy = "No move came in time. If that goes on, the cell needs more machines."
    return f"In {times} of the last {count(len(misses), 'short interval')}, {_CAUSES[cause].format(culprit)}. {remedy}"
