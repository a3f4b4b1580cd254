"""Replaces tasks while a new version is on trial, so that only the rollout itself spreads that version.

To *update* a task is to give it the new version. Every other placement, such as for a drain, a lost machine or scaling
up, gets the last good version. So a bad version cannot reach more tasks just because machines fail during its trial.
`_choose_versions` has the few exceptions, such as a task whose volume the new version has already used.

Until the rollout is promoted, only the canaries are updated. Updates and moves share the job's surge, and moves have
the first claim on it. `jobs/rollouts.py` decides whether the version passes its trial.
"""

from itertools import islice

import numpy as np

from packhorse.cell.cell import Cell
from packhorse.cell.job_state import JobState
from packhorse.control.admission import quota
from packhorse.control.reconcilers.base import Stops
from packhorse.control.reconcilers.replacement import MustLeave, Replacer
from packhorse.model.attempt import Assignment, StopCause
from packhorse.model.rollout import Rollout
from packhorse.scheduler.sampling import filter_rows
from packhorse.scheduler.static_filters import eligible

_MOVES_WAIT_S = 30.0  # how long a move waits for an update that holds the surge


class TrialReplacer(Replacer):
    """A `Replacer` for a job that has both a version on trial and a last good version.

    Here `_outdated` holds only the tasks that must leave their machines, and `_surging` counts only their moves.
    """

    def __init__(
        self, cell: Cell, job: JobState, max_surge: int, must_leave: MustLeave, rollout: Rollout, wanted: list[int]
    ) -> None:
        super().__init__(cell, job, max_surge, must_leave)
        self._rollout = rollout
        self._is_updating = rollout.is_updating
        reachable = (task for task in wanted if not job.spec.kind.one_per_machine or eligible(cell, job)[task])
        canaries = [] if rollout.promoted else list(islice(reachable, job.spec.update.canary))
        self._canaries = set(canaries)
        # These canaries keep their old task until the promotion. They are the last ones, since the others need the
        # surge only briefly.
        self._keeping_old = set(canaries[max(len(canaries) - self._max_surge, 0) :])
        self._updated: set[int] = set()
        # The candidates for an update: those that serve, those that are unhealthy, and those that are just starting.
        self._serving: Stops = []
        self._unhealthy: Stops = []
        self._starting: Stops = []
        self._proven = self._unproven = 0  # updated tasks that serve, and those that have never been healthy
        self._updating_surge = 0  # the surge that updates use
        self._unready_surge: list[Assignment] = []  # new tasks that run beside old ones and do not serve yet

    def examine(self, task: int) -> None:
        job = self._job
        if len(ids := job.by_task.get(task, [])) == 1:
            # Nearly every task of a large job is like this, so it gets a short cut.
            only = job.assignments[ids[0]]
            if only.active and self._serves(only) and not self._must_leave(only):
                if only.version in job.current:
                    self._proven += 1
                elif self._is_updating and (self._rollout.promoted or task in self._canaries):
                    self._serving.append((only, StopCause.UPDATED))
                    self.result.in_transition = True
                return
        live = [each for each in job.of_task(task) if each.live]
        active = [each for each in reversed(live) if each.active]
        if new := next((each for each in active if each.version in job.current and not self._must_leave(each)), None):
            self._examine_updated(new, [each for each in live if each is not new])
        elif (must_move := [each for each in active if each.version in job.current]) and any(
            each.version not in job.current and self._serves(each) for each in active
        ):  # keep the old task, and update it again once it is on a machine where it may stay
            self.result.stop += [(each, self._must_leave(each) or StopCause.UPDATED) for each in must_move]
        else:
            self._reconcile_task(task, live)
            if len(active) == 1 and not (self._must_leave(active[0]) or active[0].withheld):
                self._note_candidate(active[0])

    def roll(self) -> None:
        """Spend what is left of the allowance, first on the tasks that must move and then on updates."""
        surge_left = self._max_surge - self._surging - self._updating_surge
        surge_left -= self._place_exiting(surge_left)
        if self._outdated and surge_left <= 0 and not self._surging:
            self._undo_an_update()
        surge_left -= self._replace(self._job.fallback(), self._outdated, surge_left)
        self._choose_versions()
        if not self.result.stop:
            self._update_tasks(surge_left)

    def _undo_an_update(self) -> None:
        """Free the surge for a move by stopping the oldest new task that does not serve, once it has had some time.

        The new version may never become healthy, and a drain must not wait for it.
        """
        if (oldest := min(self._unready_surge, key=lambda each: each.id, default=None)) is None:
            return
        if self._cell.now_s >= (due_s := oldest.placed_at + _MOVES_WAIT_S):
            self.result.stop.append((oldest, StopCause.SURGE_NEEDED))
        else:
            self.result.revisit_at_s = due_s

    def _replace_cause(self, assignment: Assignment) -> StopCause | None:
        return self._must_leave(assignment)

    def _examine_updated(self, new: Assignment, others: list[Assignment]) -> None:
        """Examine a task that has the new version.

        `others` are its other live assignments: one of the old version, or one of the new that it is moving from.
        """
        task, serves, current = new.task, self._serves(new), self._job.current
        self._updated.add(task)
        self._proven += serves
        self._unproven += not serves and new.healthy_at is None
        self.result.in_transition |= bool(others) or not serves
        keeps_old = task in self._keeping_old or not serves
        old = [each for each in others if each.active and each.version not in current and keeps_old]
        cover = None if serves or old else next((each for each in others if each.active and self._serves(each)), None)
        unneeded = (each for each in others if each.active and each is not cover and each not in old)
        self.result.stop += [(each, self._must_leave(each) or StopCause.UPDATED) for each in unneeded]
        if old:
            self._unready_surge += [] if serves else [new]
            self._reconcile_task(task, [each for each in others if each.version not in current], is_served=serves)
        else:
            self._unavailable += not (serves or cover)
        if not (new.withheld or (serves and old)):
            self._updating_surge += any(not self._cell.given_up(each) for each in others)

    def _note_candidate(self, old: Assignment) -> None:
        """List a task of the old version as a candidate for an update, if it may be updated now."""
        if not (self._is_updating and self._may_get_new(old.task)):
            return
        self.result.in_transition = True
        if self._serves(old):
            self._serving.append((old, StopCause.UPDATED))
        else:
            has_had_time = old.placed_at <= self._rollout.since_s or old.progress.streak or old.progress.relapses
            (self._unhealthy if has_had_time else self._starting).append((old, StopCause.UPDATED))

    def _may_get_new(self, task: int) -> bool:
        return not self._rollout.halted and (self._rollout.promoted or task in self._canaries)

    def _choose_versions(self) -> None:
        """Give the last good version to the tasks that need a place for any other reason than their own update."""
        cell, job, result = self._cell, self._job, self.result
        good = [] if job.fallback() is job else [task for task in result.place if not self._stays_new(task)]
        self._unproven += len(result.place) - len(good)
        # The update may be the cure for an old version that fits nowhere. Such a task counts as updated, like any
        # other.
        if stranded := [task for task in good if self._found_no_room(task) and self._may_be_rescued(task)]:
            result.stuck = True
            rescued = set(self._with_room_for_new_only(stranded, max(self._proven, 1) - self._unproven))
            good = [task for task in good if task not in rescued]
            self._unproven += len(rescued)
        result.on_fallback = good if good and quota.allows_fallback(cell, job, good) else []

    def _stays_new(self, task: int) -> bool:
        """Return whether the task has already been updated, and placing it again must not undo that."""
        job = self._job
        if task in self._updated or not (earlier := job.of_task(task)):
            return False
        last = earlier[-1]
        if last.version not in job.current:
            return last.stop is StopCause.UPDATED and self._may_get_new(task)
        if job.volume(task):  # the new version may have changed the data
            return True
        is_a_restart = last.stop.follows_a_failure if last.stop else not last.live
        return not self._rollout.halted and (is_a_restart or task in self._canaries)

    def _may_be_rescued(self, task: int) -> bool:
        return self._may_get_new(task) and task not in self._updated and not self._job.job.awaiting

    def _with_room_for_new_only(self, tasks: list[int], most: int) -> list[int]:
        """Return up to `most` of the tasks for which the new version fits and the last good version does not."""
        cell, job, found = self._cell, self._job, list[int]()

        def has_room(version: JobState, task: int) -> bool:
            row = cell.own_row(version, task)
            return bool(filter_rows(cell, version.at_home(task), None if row is None else np.array([row])).room.any())

        each_alone = job.spec.kind.one_per_machine or job.volumes
        for alike in [[task] for task in tasks] if each_alone else [tasks]:
            if len(found) < most and has_room(job, alike[0]) and not has_room(job.fallback(), alike[0]):
                found += alike
        return found[: max(most, 0)]

    def _update_tasks(self, surge_left: int) -> None:
        """Update as many candidates as the allowance permits, beginning with those that do not serve.

        Each new task that serves allows one more unhealthy task to be replaced at a time.
        """
        result, not_serving = self.result, self._unhealthy + ([] if self._serving else self._starting)
        beside = [old.task for old, _ in not_serving[: max(surge_left, 0)]]
        result.place += beside
        stuck = any(map(self._found_no_room, beside))
        in_place = stuck or not self._max_surge
        most = max(self._proven, self._job.spec.update.max_unavailable or 0, 1 if in_place else 0) - self._unproven
        if most > 0 and not self._job.job.awaiting:
            unhealthy = self._unhealthy if stuck else self._unhealthy[len(beside) :]
            result.stop += unhealthy[:most] or (not_serving[:1] if in_place and not self._unproven else [])
        if not result.stop:
            self._replace(self._job, self._serving, surge_left - len(beside))
