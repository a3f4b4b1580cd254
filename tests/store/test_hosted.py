from packhorse.model.external import ReleaseLease
from packhorse.sim.invariants.convergence import check_same
from tests.control.external.test_leases import endings, lease, renew
from tests.control.external.test_vms import actions, hosts, place, report
from tests.rigs.desk import Desk


def test_leases_hosts_and_vms_outlive_their_master(store):
    desk = Desk(store=store)
    hosts(desk, "h1")
    place(desk)
    report(desk, "started", "h1")
    kept, dropped, _ = (lease(desk, cpu=0.5, ttl="100s", idle=True) for _ in range(3))
    desk.ask(ReleaseLease(dropped.job, dropped.id))
    before = desk.cell
    desk.restart()
    check_same(before, desk.cell)
    desk.silent.add("h1")
    desk.wait(90)
    renew(desk, kept)
    desk.wait(20)
    assert (endings(desk), list(desk.job("f").assignments)) == (["released", "lease_expired"], [kept.id])
    assert actions(desk) == [("none", "h1", None)]
