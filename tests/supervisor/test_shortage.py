"""Evictions that the scenarios cannot show: those for the host's own shortfall, and races with a task's exit."""

import pytest

from packhorse.model.attempt import End
from packhorse.model.machine import MachineSpec
from packhorse.model.order import AssignmentInfo, Desired, Order, Template
from packhorse.model.quantities import GIB, MIB
from packhorse.supervisor.local_assignment import Exited, Started, Verb
from packhorse.supervisor.meter import Reading
from packhorse.supervisor.shortage import HostShortfall
from packhorse.supervisor.supervisor import Supervisor
from tests.rigs.harness import job_spec

SERVICE, BATCH = 1, 2


def running():
    supervisor = Supervisor(MachineSpec(name="m", cpu_milli=4000, memory_bytes=8 * GIB, disk_bytes=100 * GIB))
    specs = {SERVICE: job_spec(resources={"memory": "2Gi"}), BATCH: job_spec(kind="batch", resources={"memory": "2Gi"})}
    orders = [Order(Template.of(spec, 1), [AssignmentInfo(each, 0, (), (), 1, 0)]) for each, spec in specs.items()]
    supervisor.apply_order(Desired(True, 1, 1, orders), 0)
    supervisor.step(0)
    for each in specs:
        supervisor.observe(Started(each, 1, None), 0)
    return supervisor


def killed(supervisor, memory_mib, disk_mib, lack):
    uses = zip((SERVICE, BATCH), memory_mib, disk_mib, strict=True)
    supervisor.measure([Reading(each, 1, 0, memory * MIB, disk * MIB) for each, memory, disk in uses], 1, lack)
    return [assignment.id for verb, assignment in supervisor.step(1).actions if verb is Verb.KILL]


@pytest.mark.parametrize(
    ("memory_mib", "disk_mib", "lack", "victims"),
    [
        ((2000, 2000), (0, 0), HostShortfall(), []),
        ((2000, 2000), (0, 0), HostShortfall(memory_bytes=4 * GIB), [BATCH]),
        ((3000, 2000), (0, 0), HostShortfall(memory_bytes=MIB), [SERVICE]),
        ((1, 1), (500, 500), HostShortfall(disk_bytes=GIB), [BATCH]),
        ((1, 1), (500, 20), HostShortfall(disk_bytes=GIB), []),
        ((1, 1), (50_000, 500), HostShortfall(disk_bytes=GIB), [SERVICE]),
    ],
)
def test_a_hosts_shortfall_evicts_tasks_over_their_share_and_the_lower_bands_if_that_helps(
    memory_mib, disk_mib, lack, victims
):
    assert killed(running(), memory_mib, disk_mib, lack) == victims


@pytest.mark.parametrize(("code", "end"), [(137, End.EVICTED), (0, End.SUCCEEDED)])
def test_work_that_was_done_before_the_kill_landed_is_not_run_again(code, end):
    supervisor = running()
    killed(supervisor, (2000, 2000), (0, 0), HostShortfall(memory_bytes=MIB))
    supervisor.observe(Exited(BATCH, 1, code), 2)
    progress = supervisor.assignments[BATCH].progress
    assert (progress.last_exit.end, progress.failures) == (end, 0)
