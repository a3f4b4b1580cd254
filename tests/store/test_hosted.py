from packhorse.model.external import ReleaseLease
from packhorse.sim.invariants.convergence import check_same
from tests.control.external.test_leases import endings, lease, renew
from tests.control.external.test_vms import actions, hosts, place, report
from tests.rigs.harness import Harness


def test_leases_hosts_and_vms_outlive_their_master(store):
    harness = Harness(store=store)
    hosts(harness, "h1")
    place(harness)
    report(harness, "started", "h1")
    kept, dropped, _ = (lease(harness, cpu=0.5, ttl="100s", idle=True) for _ in range(3))
    harness.ask(ReleaseLease(dropped.job, dropped.id))
    before = harness.cell
    harness.restart()
    check_same(before, harness.cell)
    harness.silent.add("h1")
    harness.wait(90)
    renew(harness, kept)
    harness.wait(20)
    assert (endings(harness), list(harness.job("f").assignments)) == (["released", "lease_expired"], [kept.id])
    assert actions(harness) == [("none", "h1", None)]
