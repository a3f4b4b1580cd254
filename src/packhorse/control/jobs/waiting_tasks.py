"""Keeps the line of a job's tasks that wait for a place in step with what its reconciler finds."""

from collections import OrderedDict
from itertools import takewhile

from packhorse.cell.job_state import JobState
from packhorse.control.reconcilers.base import ReconcileResult


def note_waiting(job: JobState, result: ReconcileResult, now_s: float) -> None:
    """Change which of the reconsidered tasks wait, and how. A task that goes on waiting keeps its time and cause."""
    state, place = job.scheduling, set(result.place)
    reconsidered = {*state.waiting, *state.causes} if result.reconsidered is None else result.reconsidered
    done = [task for task in reconsidered if task not in place and (task in state.waiting or task in state.causes)]
    state.stop_waiting(done)
    for task in done:
        job.tallies.touch(task)
    if state.explained_as:
        state.unexplained += (task for task in result.place if task not in state.waiting)
    _line_up(state.waiting, result, now_s)
    for part, tasks in (
        (state.on_fallback, result.on_fallback),
        (state.after_exit, result.after_exit),
        (state.provisional, result.provisional),
        (state.still_assigned, _still_assigned(job, result.place) if job.spec.parallelism else ()),
    ):
        if part or tasks:
            part.difference_update(place)
            part.update(place.intersection(tasks))
    state.in_transition, state.hopeless = result.in_transition, False


def _still_assigned(job: JobState, tasks: list[int]) -> list[int]:
    return [task for task in tasks if any(each.live for each in job.of_task(task))] if job.live_count else []


def _line_up(waiting: OrderedDict[int, float], result: ReconcileResult, now_s: float) -> None:
    """Order the tasks: those that keep their places, then the others by index, and then the surge."""
    ends = {*result.keep_place, *result.surge}
    since_s = {task: waiting.pop(task) for task in ends if task in waiting}
    if added := sorted(task for task in result.place if task not in waiting and task not in ends):
        ahead = list(takewhile(added[-1].__gt__, waiting)) if waiting and added[0] < next(reversed(waiting)) else None
        waiting.update(dict.fromkeys(added, now_s))
        for task in sorted(ahead + added, reverse=True) if ahead is not None else ():
            waiting.move_to_end(task, last=False)
    if ends:
        ends.intersection_update(result.place)
        waiting.update((task, since_s.get(task, now_s)) for task in (*result.keep_place, *result.surge) if task in ends)
        for task in filter(ends.__contains__, reversed(result.keep_place)):
            waiting.move_to_end(task, last=False)
