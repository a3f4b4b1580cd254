"""Places and preempts tiny jobs in a tiny cell, so that the scheduler's kernels are compiled before the first job."""

from collections.abc import Mapping

import numpy as np

from packhorse.cell.fit import Machines
from packhorse.control.controller import Controller
from packhorse.model.change import Counters, Snapshot
from packhorse.model.event import Connected, Now, Submit
from packhorse.model.job import DEFAULT_NAMESPACE, JobKey, JobSpec, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.priority import MAX_PRIORITY, PRODUCTION_PRIORITY
from packhorse.model.rules import HOST, Mode, Spread
from packhorse.model.settings import Settings
from packhorse.scheduler.headroom import headroom_bounds
from packhorse.scheduler.levelling import rise_and_overcommit
from packhorse.scheduler.policy import Policy
from packhorse.scheduler.rebalance import emptying
from packhorse.scheduler.sampling import filter_sample


def warm_up(settings: Settings, policies: Mapping[str, Policy]) -> None:
    now = Now(0.0, 0.0)
    controller = Controller(Snapshot(counters=Counters(salt=0)), settings, policies, now)
    controller.handle(Connected(MachineSpec(name="m", cpu_milli=1, memory_bytes=1, gpus=1)), now)
    tiny, apart = Resources(0, 0, gpu_milli=500), Spread(host=Mode.PREFER, max_skew={HOST: 2})
    controller.handle(Submit([JobSpec(name="j", replicas=2, resources=tiny, spread=apart, policy="hybrid")]), now)
    controller.step(now)
    controller.handle(Submit([JobSpec(name="k", priority=MAX_PRIORITY, resources=tiny)]), now)
    controller.handle(
        Submit([JobSpec(name="l", priority=PRODUCTION_PRIORITY, resources=Resources(0, 0), policy="hybrid")]), now
    )
    while controller.busy:
        controller.step(now)
    # These kernels are needed only later: in a large cell, for measured work, and to empty machines.
    cell, rows = controller.cell, np.arange(1)
    job = cell.jobs[JobKey(DEFAULT_NAMESPACE, "l")]
    filter_sample(cell, job, (), 1, packs=True, always=True)
    list(headroom_bounds(cell, job, Machines.of(cell.columns, rows, job.need), None))
    rise_and_overcommit(cell.columns, rows, job.need, np.zeros(1, np.int64))
    emptying.candidates(cell, None)
