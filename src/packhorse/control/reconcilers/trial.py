"""Replaces tasks while a new version is on trial, so that only the rollout itself spreads that version.

To *update* a task is to give it the new version. Every other placement, such as for a drain, a lost machine or scaling
up, gets the last good version. So a bad version cannot reach more tasks just because machines fail during its trial.
`_choose_versions` has the few exceptions, such as a task whose volume the new version has already used.

Until the rollout is promoted, only the canaries are updated. Updates and moves share the job's surge, and moves have
the first claim on it. `jobs/rollouts.py` decides whether the version passes its trial.
"""

from collections.abc import Callable, Iterable
from itertools import chain, islice
from operator import attrgetter

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission import quota
from packhorse.control.reconcilers.base import Stops
from packhorse.control.reconcilers.finding import SETTLED, Candidate, Finding
from packhorse.control.reconcilers.replacement import MustLeave, Replacer
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.rollout import Rollout
from packhorse.scheduler.sampling import filter_rows

_MOVES_WAIT_S = 30.0  # how long a move waits for an update that holds the surge
_UPDATED = Finding(updated=True, new_serves=True)
_SERVING_CANDIDATE = Finding(candidate=Candidate.SERVING, in_transition=True)


class TrialReplacer(Replacer):
    """A `Replacer` for a job that has both a version on trial and a last good version.

    Here a finding is `outdated` only if the task must leave its machine, and `surging` counts only such moves.
    """

    def __init__(
        self, cell: Cell, job: JobState, max_surge: int, must_leave: MustLeave, rollout: Rollout, canaries: list[int]
    ) -> None:
        super().__init__(cell, job, max_surge, must_leave)
        self._rollout = rollout
        self._is_updating = rollout.is_updating
        self._canaries = set(canaries)
        # These canaries keep their old task until the promotion. They are the last ones, since the others need the
        # surge only briefly.
        self._keeping_old = set(canaries[max(len(canaries) - self._max_surge, 0) :])
        self._newly_unproven = 0  # the tasks without a place that are to get the new version

    @property
    def terms(self) -> tuple[object, ...]:
        rollout = self._rollout
        stage = rollout.since_s, rollout.promoted, rollout.halted, self._is_updating
        return *super().terms, *stage, self._canaries, self._keeping_old

    def examine(self, task: int, live: list[Assignment], stops: Stops) -> Finding:
        job = self._job
        is_alone = len(job.by_task.get(task, ())) == len(live) == 1
        if is_alone and not (only := live[0]).stop and self._serves(only) and not self._must_leave(only):
            # Nearly every task of a large job is like this, so it gets a short cut.
            if only.version in job.current:
                return _UPDATED
            return _SERVING_CANDIDATE if self._is_updating and self._may_get_new(task) else SETTLED
        active = [each for each in reversed(live) if each.active]
        if new := next((each for each in active if each.version in job.current and not self._must_leave(each)), None):
            return self._examine_updated(new, [each for each in live if each is not new], stops)
        if (must_move := [each for each in active if each.version in job.current]) and any(
            each.version not in job.current and self._serves(each) for each in active
        ):  # keep the old task, and update it again once it is on a machine where it may stay
            stops += [(each, self._must_leave(each) or StopCause.UPDATED) for each in must_move]
            return SETTLED
        finding = self._examine(task, live, stops)
        if len(active) == 1 and not (self._must_leave(active[0]) or active[0].withheld):
            return self._as_candidate(active[0], finding)
        return finding._replace(stays_new=self._stays_new(task))

    def _spend(self, exiting: list[int]) -> None:
        """Spend what is left of the allowance, first on the tasks that must move and then on updates."""
        if self._result.unfinished:
            self._place_exiting(exiting, 0)
            self._choose_versions()
            return
        surge_left = self._max_surge - self._total("surging") - self._total("updating_surge")
        surge_left -= self._place_exiting(exiting, surge_left)
        if any(each.outdated for each, _ in self._findings.counts()):
            if surge_left <= 0 and not self._total("surging"):
                self._undo_an_update()
            surge_left -= self._replace(self._job.fallback(), attrgetter("outdated"), surge_left)
        self._choose_versions()
        if not self._result.stop:
            self._update_tasks(surge_left)

    def _undo_an_update(self) -> None:
        """Free the surge for a move by stopping the oldest new task that does not serve, once it has had some time.

        The new version may never become healthy, and a drain must not wait for it.
        """
        job = self._job
        placed = (each for task in self._findings.tasks(attrgetter("unready_surge")) for each in job.of_task(task))
        unready = (each for each in placed if each.active and each.version in job.current)
        if (oldest := min(unready, key=lambda each: each.id, default=None)) is None:
            return
        if self._cell.now_s >= (due_s := oldest.placed_at + _MOVES_WAIT_S):
            self._result.stop.append((oldest, StopCause.SURGE_NEEDED))
        else:
            self._result.revisit_at_s = due_s

    def _replace_cause(self, assignment: Assignment) -> StopCause | None:
        return self._must_leave(assignment)

    def _examine_updated(self, new: Assignment, others: list[Assignment], stops: Stops) -> Finding:
        """Examine a task that has the new version.

        `others` are its other live assignments: one of the old version, or one of the new that it is moving from.
        """
        task, serves, current = new.task, self._serves(new), self._job.current
        keeps_old = task in self._keeping_old or not serves
        old = [each for each in others if each.active and each.version not in current and keeps_old]
        cover = None if serves or old else next((each for each in others if each.active and self._serves(each)), None)
        unneeded = (each for each in others if each.active and each is not cover and each not in old)
        stops += [(each, self._must_leave(each) or StopCause.UPDATED) for each in unneeded]
        if old:
            of_old = [each for each in others if each.version not in current]
            finding = self._examine(task, of_old, stops, is_served=serves)
        else:
            finding = Finding(unavailable=not (serves or cover))
        uses_surge = not (new.withheld or (serves and old))
        return finding._replace(
            in_transition=finding.in_transition or bool(others) or not serves,
            updated=True,
            new_serves=serves,
            unproven=not serves and new.healthy_at is None,
            updating_surge=uses_surge and any(not self._cell.given_up(each) for each in others),
            unready_surge=bool(old) and not serves,
        )

    def _as_candidate(self, old: Assignment, finding: Finding) -> Finding:
        """Mark a task of the old version as a candidate for an update, if it may be updated now."""
        if not (self._is_updating and self._may_get_new(old.task)):
            return finding
        has_had_time = old.placed_at <= self._rollout.since_s or old.progress.streak or old.progress.relapses
        unwell = Candidate.UNHEALTHY if has_had_time else Candidate.STARTING
        position = self._job.by_task[old.task].index(old.id)
        return finding._replace(
            candidate=Candidate.SERVING if self._serves(old) else unwell, old=position, in_transition=True
        )

    def _may_get_new(self, task: int) -> bool:
        return not self._rollout.halted and (self._rollout.promoted or task in self._canaries)

    def _choose_versions(self) -> None:
        """Give the last good version to the tasks that need a place for any other reason than their own update."""
        cell, job, findings, result = self._cell, self._job, self._findings, self._result
        has_fallback = job.has_fallback
        good = [task for task in result.place if has_fallback and not findings[task].stays_new]
        self._newly_unproven = sum(
            tasks for each, tasks in findings.counts() if _is_unplaced(each) and (each.stays_new or not has_fallback)
        )
        self._newly_unproven += sum(findings[task].stays_new or not has_fallback for task in result.surge)
        if not has_fallback:
            return

        def all_good() -> Iterable[int]:
            unplaced = findings.tasks(lambda each: _is_unplaced(each) and not each.stays_new)
            return chain(unplaced, (task for task in result.surge if not findings[task].stays_new))

        rescued = [] if result.unfinished else self._rescue(all_good())
        self._newly_unproven += len(rescued)
        self._reconsider(rescued)
        good = [task for task in good if task not in rescued]
        if good and not quota.allows_fallback(cell, job, (task for task in all_good() if task not in rescued)):
            self._reconsider(list(all_good()))
        else:
            result.on_fallback = good

    def _reconsider(self, tasks: list[int]) -> None:
        """Give the new version to these tasks that need a place, for as long as the reason lasts."""
        result, findings = self._result, self._findings
        more = sorted(set(tasks).difference(result.place))
        result.reconsidered = {*(result.reconsidered or ()), *more}
        result.place += more
        result.after_exit += [task for task in more if findings[task].exiting]
        result.provisional += tasks

    def _stays_new(self, task: int) -> bool:
        """Return whether the task has already been updated, and placing it again must not undo that."""
        job = self._job
        if not (earlier := job.of_task(task)):
            return False
        last = earlier[-1]
        if last.version not in job.current:
            return last.stop is StopCause.UPDATED and self._may_get_new(task)
        if job.volume(task):  # the new version may have changed the data
            return True
        is_a_restart = last.stop.follows_a_failure if last.stop else not last.live
        return not self._rollout.halted and (is_a_restart or task in self._canaries)

    def _rescue(self, good: Iterable[int]) -> list[int]:
        """Return a few of the tasks for which the new version fits and the last good version does not.

        The update may be the cure for an old version that fits nowhere. Such a task counts as updated, like any other.
        """
        cell, job = self._cell, self._job

        def has_room(version: JobState, task: int) -> bool:
            row = cell.own_row(version, task)
            return bool(filter_rows(cell, version.at_home(task), None if row is None else np.array([row])).room.any())

        def fits_new_only(task: int) -> bool:
            return has_room(job, task) and not has_room(job.fallback(), task)

        if self._rollout.halted or job.job.awaiting:
            return []
        stranded = (
            task
            for task in good
            if self._found_no_room(task) and self._may_get_new(task) and not self._findings[task].updated
        )
        if (first := next(stranded, None)) is None:
            return []
        self._result.stuck = True
        most = max(self._total("new_serves"), 1) - self._total("unproven") - self._newly_unproven
        tasks: Iterable[int] = chain([first], stranded)
        if job.spec.kind.one_per_machine or job.volumes:
            tasks = filter(fits_new_only, tasks)
        elif most > 0 and not fits_new_only(first):
            return []
        return list(islice(tasks, max(most, 0)))

    def _update_tasks(self, surge_left: int) -> None:
        """Update as many candidates as the allowance permits, beginning with those that do not serve.

        Each new task that serves allows one more unhealthy task to be replaced at a time.
        """
        result, kinds = self._result, {each.candidate for each, _ in self._findings.counts()}
        unhealthy, starting = _is(Candidate.UNHEALTHY), _is(None if Candidate.SERVING in kinds else Candidate.STARTING)
        beside, stuck = self._surge(self._job, unhealthy, surge_left)
        more, more_stuck = self._surge(self._job, starting, surge_left - beside)
        stuck |= more_stuck
        in_place, unproven = stuck or not self._max_surge, self._total("unproven") + self._newly_unproven
        most = max(self._total("new_serves"), self._max_unavailable or 0, 1 if in_place else 0) - unproven
        if most > 0 and not self._job.job.awaiting:
            result.stop += islice(self._to_replace(unhealthy, 0 if stuck else beside), min(most, self._may_stop))
            if in_place and not (result.stop or unproven):
                result.stop += islice(chain(self._to_replace(unhealthy), self._to_replace(starting)), 1)
        if not result.stop:
            self._replace(self._job, _is(Candidate.SERVING), surge_left - beside - more)


def _is(kind: Candidate | None) -> Callable[[Finding], bool]:
    """Return a test for candidates of this kind. With None, no finding passes."""
    return lambda finding: kind is not None and finding.candidate is kind


def _is_unplaced(finding: Finding) -> bool:
    return finding.missing or finding.exiting
