"""Places and preempts tiny jobs in a tiny cell, so that the scheduler's kernels are compiled before the first job."""

from collections.abc import Mapping

from packhorse.control.controller import Controller
from packhorse.model.change import Counters, Snapshot
from packhorse.model.event import Connected, Now, Submit
from packhorse.model.job import JobSpec, Resources
from packhorse.model.machine import MachineSpec
from packhorse.model.priority import MAX_PRIORITY
from packhorse.model.rules import HOST, Mode, Spread
from packhorse.model.settings import Settings
from packhorse.scheduler.policy import Policy


def warm_up(settings: Settings, policies: Mapping[str, Policy]) -> None:
    now = Now(0.0, 0.0)
    controller = Controller(Snapshot(counters=Counters(salt=0)), settings, policies, now)
    controller.handle(Connected(MachineSpec(name="m", cpu_milli=1, memory_bytes=1, gpus=1)), now)
    tiny, apart = Resources(0, 0, gpu_milli=500), Spread(host=Mode.PREFER, max_skew={HOST: 2})
    controller.handle(Submit([JobSpec(name="j", replicas=2, resources=tiny, spread=apart, policy="hybrid")]), now)
    controller.step(now)
    controller.handle(Submit([JobSpec(name="k", priority=MAX_PRIORITY, resources=tiny)]), now)
    controller.handle(
        Submit([JobSpec(name="l", priority=MAX_PRIORITY, resources=Resources(0, 0), policy="hybrid")]), now
    )
    while controller.busy:
        controller.step(now)
