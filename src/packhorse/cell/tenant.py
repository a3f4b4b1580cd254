"""Holds the running totals of one namespace: its use of quota, what it holds, its errors and its preemptions."""

from bisect import bisect_left, insort
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush
from operator import add

from packhorse.cell.job_state import JobState
from packhorse.cell.need import Need
from packhorse.cell.quota_usage import quota_usage
from packhorse.model.attempt import Assignment, Phase, StopCause
from packhorse.model.job import Awaiting, JobKey, JobSpec, Kind, Purchase
from packhorse.model.machine import Machine
from packhorse.model.namespace import Eviction, Namespace, NamespaceSpec, Usage
from packhorse.model.priority import Band
from packhorse.model.secret import Secret

RESERVED = "reserved"  # the name of the pool of reserved room
ERROR_WINDOW_S = 300.0  # how long a failure counts towards the error rate
START_UP_S = 15.0  # how long a task without a health check may take to become healthy

_UNWANTED = StopCause.JOB_STOPPED, StopCause.SCALED_DOWN
_Queued = tuple[int, int, JobKey]  # the negated priority, the arrival and the job


def pools(priority: int, purchase: Purchase) -> tuple[str, ...]:
    """Return the *pools* that a job counts against: its band's quota and, if it is reserved, the reserved room."""
    return (Band.of(priority), RESERVED) if purchase is Purchase.RESERVED else (Band.of(priority),)


def pledged(pool: str) -> str:
    """Return the key in `Tenant.usage` for the part of a pool's usage that is from jobs which still wait for others."""
    return f"{pool}, pledged"


def held_on(machines: Sequence[Machine], need: Need, sign: int) -> list[int]:
    """Return what one task on each of these machines holds in all, laid out like `Tenant.held`, times `sign`."""
    shares = sum(need.share_of(each.spec.gpu_memory_bytes) for each in machines) if need.devices else 0
    (cpu, memory, disk), tasks = need.amounts[:3], sign * len(machines)
    return [tasks * cpu, tasks * memory, tasks * disk, sign * need.devices * shares]


def unhealthy(assignment: Assignment, spec: JobSpec, now_s: float) -> bool:
    """Whether a running task has stopped being healthy, or is overdue in becoming healthy."""
    progress = assignment.progress
    if progress.healthy or progress.phase is not Phase.RUNNING:
        return False
    return progress.relapses > 0 or now_s - (assignment.started_at or now_s) > (
        spec.health.startup_s if spec.health else START_UP_S
    )


class Tenant:
    """A namespace's record, with its jobs, its secrets, and the totals that quota and preemption go by.

    It is to a `Namespace` what `JobState` is to a `Job`. `Cell.apply` keeps the totals up to date, so that no rule has
    to walk all the namespace's tasks. `usage` counts requests, including those of waiting tasks, and is for quota.
    `held` counts the charges of active assignments, and is for fair share.
    """

    def __init__(self, record: Namespace) -> None:
        self.record = record
        self.jobs: dict[JobKey, JobState] = {}
        self.secrets: dict[str, Secret] = {}
        self.system_jobs: dict[JobKey, JobState] = {}  # `usage` leaves them out, as their size depends on the machines
        self.usage: dict[str, Usage] = {}  # by pool, and by `pledged(pool)` for a part of each
        self.queued: dict[Band, list[_Queued]] = {}  # the jobs that wait for quota, in order
        self.held = [0, 0, 0, 0]  # CPU, memory, disk and millionths of a GPU
        self.running = 0  # how many assignments are active
        self._service_tasks = 0  # how many of those belong to services
        self.unfinished = 0  # how many tasks are running or have yet to run
        self._counted: dict[JobKey, tuple[tuple[str, ...], Usage, int]] = {}  # what each job last added to the totals
        self._entries: dict[JobKey, tuple[Band, _Queued]] = {}  # each job's entry in `queued`
        self._suspects: dict[tuple[JobKey, int], Assignment] = {}  # service tasks that may count towards the error rate
        self._evictions: dict[int, Eviction] = {}  # those that count against the budget, by assignment id
        self._expiries: list[tuple[float, int]] = []  # a heap of when each eviction expires; it may have stale entries

    @property
    def spec(self) -> NamespaceSpec:
        return self.record.spec

    def put_job(self, job: JobState) -> None:
        self.remove_job(job.key)
        self.jobs[job.key] = job
        if job.spec.kind.one_per_machine:
            self.system_jobs[job.key] = job
        if job.job.awaiting is Awaiting.QUOTA and not job.job.stopped:
            band, entry = self._entries[job.key] = (
                Band.of(job.spec.priority),
                (-job.spec.priority, job.job.arrival, job.key),
            )
            insort(self.queued.setdefault(band, []), entry)
        self.recount(job)

    def remove_job(self, key: JobKey) -> None:
        self.jobs.pop(key, None)
        self.system_jobs.pop(key, None)
        self._discount(key)
        if key in self._entries:
            band, entry = self._entries.pop(key)
            del self.queued[band][bisect_left(self.queued[band], entry)]

    def recount(self, job: JobState) -> None:
        """Replace the job's part of `usage` and `unfinished` with its present figures."""
        self._discount(job.key)
        counted_in = pools(job.spec.priority, job.spec.purchase)
        counted_in += tuple(map(pledged, counted_in)) if job.job.awaiting else ()
        unfinished = 0 if job.job.stopped else job.spec.replicas - len(job.results)
        self._counted[job.key] = counted_in, (usage := quota_usage(job)), unfinished
        self.unfinished += unfinished
        for pool in counted_in:
            self.usage[pool] = self.usage.get(pool, Usage()).plus(usage)

    def _discount(self, key: JobKey) -> None:
        counted_in, usage, unfinished = self._counted.pop(key, ((), Usage(), 0))
        self.unfinished -= unfinished
        for pool in counted_in:
            self.usage[pool] = self.usage[pool].plus(usage, -1)

    def count_tasks(self, spec: JobSpec, amounts: Sequence[int], tasks: int) -> None:
        """Count tasks that have become active, and what they hold. Both are negative for those that cease to be."""
        self.held[:] = map(add, self.held, amounts)
        self.running += tasks
        self._service_tasks += tasks * (spec.kind is Kind.SERVICE)

    def note_new_tasks(self, assignments: Iterable[Assignment]) -> None:
        for each in assignments:
            if self._suspects or each.last_error_at is not None or each.progress.phase is Phase.RUNNING:
                self.note_health(each)

    def note_health(self, assignment: Assignment) -> None:
        """Note whether a service's task may count towards the error rate.

        A failure still counts while the task is between machines.
        """
        task, progress = (assignment.job, assignment.task), assignment.progress
        if task in self._suspects and self._suspects[task].id > assignment.id:
            return
        doubtful = progress.phase is Phase.RUNNING and not (progress.healthy or assignment.stop)
        if (doubtful or assignment.last_error_at is not None) and assignment.stop not in _UNWANTED:
            self._suspects[task] = assignment
        else:
            self._suspects.pop(task, None)

    def error_rate_percent(self, now_s: float) -> float:
        """Return the share of its service tasks that have failed or been unhealthy lately.

        If outside monitoring has lately pushed a higher rate, return that instead.
        """
        since_s, pushed = now_s - ERROR_WINDOW_S, self.record.pushed_rate
        failing = unplaced = 0
        for task, suspect in list(self._suspects.items()):
            wanted = suspect.job in self.jobs and not self.jobs[suspect.job].job.stopped
            if wanted and (
                (suspect.last_error_at or since_s) > since_s
                or (suspect.active and unhealthy(suspect, self.jobs[suspect.job].settings(suspect.version), now_s))
            ):
                failing += 1
                unplaced += not suspect.active
            elif suspect.progress.healthy or not suspect.active:
                del self._suspects[task]
        own = 100 * failing / (self._service_tasks + unplaced) if failing else 0.0
        return max(own, pushed.percent if pushed and pushed.at_s > since_s else 0.0)

    def may_be_shielded(self, now_s: float) -> bool:
        """Whether its budget or its error rate might protect its tasks from preemption.

        If not, one preempting task may take any of them, and only an eviction or an error can change that.
        """
        pushed = self.record.pushed_rate
        lately = pushed is not None and pushed.at_s > now_s - ERROR_WINDOW_S
        return bool(lately or self._suspects or self.spec.strict_budget or (self._evictions and self.preempted(now_s)))

    def note_eviction(self, eviction: Eviction) -> None:
        key = eviction.assignment or -len(self._expiries) - 1  # a snapshot of format 1 names no assignments
        self._evictions[key] = eviction
        heappush(self._expiries, (eviction.expires_s, key))
        self.preempted(eviction.at_s)  # on a standby, nothing else clears out the old ones

    @property
    def evictions(self) -> list[Eviction]:
        return list(self._evictions.values())

    @property
    def window_empty_s(self) -> float:
        """The cell time at which all the preemptions so far will have stopped counting."""
        return max((each.expires_s for each in self._evictions.values()), default=0.0)

    def preempted(self, now_s: float) -> int:
        """Return how many preemptions still count against its budget, and drop those that have expired."""
        while self._expiries and self._expiries[0][0] < now_s:
            expires_s, key = heappop(self._expiries)
            if key in self._evictions and self._evictions[key].expires_s == expires_s:
                del self._evictions[key]
        return len(self._evictions)
