"""An exception in a rule affects one request, one job or one part of a step, and the leader goes on."""

import asyncio
import contextlib
import functools

import pytest
from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.control import handlers, settling, ticks
from packhorse.control.machines import reports
from packhorse.control.transaction.guard import Guard
from packhorse.master.core import leader as leader_module
from packhorse.model import event as events
from packhorse.model import external
from packhorse.model.access import Credential
from packhorse.model.attempt import Phase, Progress
from packhorse.model.change import Keyring
from packhorse.model.idempotency import IdempotencyRecord
from packhorse.model.inventory import Inventory
from packhorse.model.namespace import unrestricted
from packhorse.model.order import Report
from packhorse.model.secret import Secret
from packhorse.store.sqlite import open_sqlite
from packhorse.store.store import Store
from tests.rigs.harness import Harness, job_spec, key, machine
from tests.rigs.leading import Agents, take_charge

WEB = key("web")
SECRET = Secret("default", "word", b"", is_text=True, set_at=0)


def blank(kind, **fields):
    """Return an event with empty fields. Its handler will be broken, so nothing reads them."""
    return kind(**{each.name: None for each in structs.fields(kind) if each.required} | fields)


# Each event, and the function that handles it: in a module of `control`, or in one of the controller's rules.
HANDLERS = [
    (events.Submit([]), "job_requests.submit"),
    (events.Scale(WEB, 2), "job_requests.scale"),
    (events.Stop(WEB), "job_requests.stop"),
    (events.Restart(WEB), "job_requests.restart"),
    (events.Remove(WEB), "job_requests.remove"),
    (events.Promote(WEB), "rollouts.promote"),
    (events.ReleaseVolumes(WEB, None), "volumes.release"),
    (events.AttachVolume(1, WEB, 0), "volumes.attach"),
    (events.DeleteVolume(1, "default"), "volumes.delete"),
    (events.Enrol("b", "digest"), "enrolment.enrol"),
    (events.Connected(machine("b")), "rules.liveness.connected"),
    (events.StatusReported("a"), "rules.liveness.note_contact"),
    (events.InventoryReported(Inventory("a")), "reports.take_inventory"),
    (events.UsageReported("a"), "rules.estimates.take"),
    (events.Heard(["a"]), "rules.liveness.note_contact"),
    (events.Disconnected("a"), "rules.liveness.disconnected"),
    (events.LinksLost(["a"]), "rules.liveness.links_lost"),
    (events.Drain(["a"]), "rules.drains.drain"),
    (events.Cordon(["a"]), "maintenance.cordon"),
    (events.Retaint("a"), "maintenance.retaint"),
    (events.Abandon(["a"]), "rules.liveness.abandon"),
    (events.RemoveMachine("a"), "maintenance.remove"),
    (events.IssueToken(blank(Credential)), "tokens.issue"),
    (events.RotateKeyring(Keyring(b""), []), "tokens.rekey"),
    (events.RevokeToken("token"), "tokens.revoke"),
    (events.PutNamespace(unrestricted()), "namespaces.put"),
    (events.RemoveNamespace("team"), "namespaces.remove"),
    (events.PushErrorRate("default", 1), "namespaces.push_error_rate"),
    (events.PutSecret(SECRET), "secrets.put"),
    (events.RemoveSecret("default", "word"), "secrets.remove"),
    (events.Seed(WEB, []), "seeding.seed"),
    (events.Rebalance([]), "rules.mover.begin"),
    (blank(events.PutWebhook), "webhooks.put"),
    (events.RemoveWebhook("hook"), "webhooks.remove"),
    (blank(events.WebhookDelivered), "webhooks.note_delivery"),
    (events.TookOver("", {}), "preemption_budget.resume"),
    (events.RequestCompleted(blank(IdempotencyRecord)), "rules.ctx.log.record"),
    (blank(events.Trust), "network.trust"),
    (blank(events.ListenersReported), "rules.ctx.log.record"),
    (blank(events.BeginSession), "sessions.begin"),
    (blank(events.EndSession), "sessions.end"),
    (blank(events.PutSignIn), "sessions.configure"),
    (blank(events.Audit), "audit.note"),
    (events.Tick(), "ticks.tick"),
    (blank(external.AskForWork), "rules.proposals.attend"),
    (blank(external.Propose), "rules.proposals.take"),
    (blank(external.Register), "rules.offers.register"),
    (blank(external.Deregister), "rules.offers.deregister"),
    (blank(external.AskForOffers), "rules.offers.attend"),
    (blank(external.Accept), "rules.offers.accept"),
    (blank(external.Decline), "rules.offers.decline"),
    (blank(external.TakeLease), "rules.leases.take"),
    (blank(external.RenewLease), "rules.leases.renew"),
    (blank(external.ReleaseLease), "rules.leases.release"),
    (blank(external.RegisterHosts), "vms.register"),
    (blank(external.ReportVm), "vms.report"),
    (blank(external.MigrateVm), "vms.migrate"),
    (blank(external.ReleaseVm), "vms.release"),
]
FROM_AGENTS = events.StatusReported, events.Heard, events.InventoryReported, events.UsageReported, events.Disconnected


class Broken:
    def __init__(self, error=ZeroDivisionError):
        self.error, self.calls = error, 0

    def __call__(self, *_, **__):
        self.calls += 1
        raise self.error("planted")


def owner_of(controller, path):
    first, *steps, name = path.split(".")
    root = {"rules": controller._rules, "settling": settling}.get(first) or getattr(handlers, first)
    return functools.reduce(getattr, steps, root), name


def with_a_leader(tmp_path, story):
    async def serve():
        agents = Agents()
        leader, serving = await take_charge(Store(open_sqlite(tmp_path / "cell.db")), agents, tmp_path)
        leader.tell(events.Connected(machine("a", cpu=64, memory_gib=64)))
        epoch = leader.cell.counters.epoch
        await story(leader, agents)
        assert (leader.cell.counters.epoch, agents.dropped) == (epoch, False)
        serving.cancel()

    asyncio.run(serve())


async def is_started(leader, agents, name):
    leader.tell(events.Submit([job_spec(name)]))
    async with asyncio.timeout(10):
        while not any(order.template.job.name == name for desired in agents.told for order in desired.run):
            await asyncio.sleep(0.002)
    return True


def test_every_kind_of_event_has_a_handler():
    assert set(handlers.HANDLERS) == set(events.Event.__subclasses__())


def test_every_kind_of_event_is_in_the_table():
    assert {type(event) for event, _ in HANDLERS} == set(events.Event.__subclasses__())


def test_each_handler_that_raises_costs_only_its_request(tmp_path, monkeypatch):
    async def story(leader, agents):
        for number, (event, path) in enumerate(HANDLERS):
            with monkeypatch.context() as patch:
                patch.setattr(*owner_of(leader._controller, path), broken := Broken())
                # An exception would close the agent's link.
                with contextlib.nullcontext() if isinstance(event, FROM_AGENTS) else pytest.raises(ZeroDivisionError):
                    leader.tell(event)
            assert (path, broken.calls, await is_started(leader, agents, f"job-{number}")) == (path, 1, True)

    with_a_leader(tmp_path, story)


@pytest.mark.parametrize("error", [ZeroDivisionError, events.RefusedError])
def test_each_part_of_a_tick_that_raises_costs_only_itself(tmp_path, monkeypatch, caplog, error):
    monkeypatch.setattr(leader_module, "_TICK_S", 0.002)
    in_turn, tick, seen = Guard.in_turn, {"part": None, "size": 1}, []

    def with_one_broken(guard, *parts):
        if parts[0][0] != "watching the clock":
            return in_turn(guard, *parts)
        tick["size"] = len(parts)
        doing, _ = parts[tick["part"] or 0]
        last = "the last", lambda: seen.append(tick["part"])
        return in_turn(guard, *((name, Broken(error) if name == doing else part) for name, part in parts), last)

    monkeypatch.setattr(Guard, "in_turn", with_one_broken)

    async def story(leader, agents):
        part = 0
        while part < tick["size"]:
            tick["part"] = part
            async with asyncio.timeout(10):
                while seen.count(part) < 2:
                    await asyncio.sleep(0.002)
            assert await is_started(leader, agents, f"job-{part}")
            part += 1

    with_a_leader(tmp_path, story)
    logged = [each for each in caplog.records if "failed while" in each.getMessage()]
    assert len(logged) == tick["size"] > 20


def test_ticks_go_on_after_one_has_raised_as_a_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(leader_module, "_TICK_S", 0.002)
    monkeypatch.setattr(ticks, "tick", broken := Broken(events.RefusedError))

    async def story(leader, agents):
        async with asyncio.timeout(10):
            while broken.calls < 3:
                await asyncio.sleep(0.002)

    with_a_leader(tmp_path, story)


@pytest.fixture
def harness():
    harness = Harness(machine("a"))
    harness.failures = []
    harness.controller.contain_failures(harness.failures.append)
    return harness


@pytest.mark.parametrize(
    "path",
    [
        "rules.orchestrator._note_waiting",
        "rules.mover.undo_failed_moves",
        "rules.placer._take_turn",
        "rules.placer.carry_out",
    ],
)
def test_a_rule_that_raises_on_one_job_costs_that_job_until_it_stops_raising(harness, monkeypatch, path):
    rule = getattr(*(target := owner_of(harness.controller, path)))

    def picky(*arguments):
        if any(getattr(each, "key", None) == WEB for each in arguments):
            raise ZeroDivisionError("planted")
        return rule(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(*target, picky)
        harness.handle(events.Submit([job_spec("web"), job_spec("other")]))
        harness.wait(12)
        assert (harness.homes(), harness.homes("other")) == ([], ["a"])
        assert "internal error" in harness.view().summary().note
    harness.wait(5)
    assert (harness.homes(), harness.job().scheduling.error, len(harness.failures)) == (["a"], "", 3)


@pytest.mark.parametrize(
    "path",
    [
        "rules.estimates.take_kills",
        "rules.waits.release",
        "settling.keep_reserved",
        "rules.workload.revise",
        "rules.bookings.settle",
    ],
)
def test_a_part_of_a_step_that_keeps_raising_does_not_stop_placement_or_spin(harness, monkeypatch, path):
    monkeypatch.setattr(*owner_of(harness.controller, path), Broken())
    harness.handle(events.Connected(machine("b")), events.Submit([job_spec()]))
    assert (len(harness.homes()), bool(harness.failures)) == (1, True)


def test_reports_and_orders_that_a_rule_failed_on_are_not_lost(harness, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(*owner_of(harness.controller, "rules.ctx.dispatch._template"), Broken())
        harness.run()
        patch.setattr(reports, "take_reports", Broken())
        harness.handle(events.StatusReported("a", [Report(harness.live()[0].id, Progress(phase=Phase.RUNNING))]))
    harness.sent.clear()
    harness.wait(1)
    assert (harness.states(), [len(desired.run) for _, desired in harness.sent]) == (["running"], [1])


def test_a_change_that_is_applied_in_part_still_makes_the_leader_reload(tmp_path, monkeypatch):
    async def story():
        leader, serving = await take_charge(Store(open_sqlite(tmp_path / "cell.db")), Agents(), tmp_path)
        monkeypatch.setattr(Cell, "_put_machine", Broken())
        with pytest.raises(leader_module.LeaderUnavailableError, match="reloading"):
            leader.tell(events.Connected(machine("a")))
        assert not leader.leading
        serving.cancel()

    asyncio.run(story())
