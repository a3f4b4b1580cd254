"""Tests occupancy, history queries, replay and retention, on both databases."""

import json
import random
from itertools import product

import pytest
from msgspec import structs

from packhorse.cell.cell import checkpoint_of
from packhorse.master.history.replay_program import ReplayRequest, verify
from packhorse.master.views import history_rows
from packhorse.model import event as events
from packhorse.model.attempt import End, Phase, Progress
from packhorse.model.inventory import Inventory
from packhorse.model.order import Report
from packhorse.model.webhook import Webhook
from packhorse.plugins import Policies
from packhorse.scheduler.policy import Scores
from packhorse.store import audit, history, occupancy, recording, retention
from packhorse.store.database import StoreError
from packhorse.store.selection import PageCursor, Selection
from tests.rigs.harness import Harness, job_spec, key, machine
from tests.store.test_store import run_sql

START = 1e9


def harness_on(store, *machines, **settings):
    harness = Harness(*machines or [machine("a", 8, 64), machine("b", 8, 64)], store=store, **settings)
    begin_term(harness)
    return harness


def begin_term(harness, release="1.0"):
    harness.handle(events.TookOver(release, Policies().versions()))


def ranges(store, **asked):
    return store.read(occupancy.ranges, Selection(**asked))


def verified(harness, policies=None, **asked):
    news = list(
        verify(harness.store.engine, ReplayRequest(harness.cell.counters.decision, **asked), policies or Policies())
    )
    return news[-1], [each for some in news for each in some.differences]


def busy_years(harness, seed):
    """Run tasks that last from seconds to years in three namespaces. Return where and when each ran."""
    rng, stays = random.Random(seed), {}
    for number in range(60):
        harness.seconds += rng.choice([1, 10, 1000, 10**5, 10**7])
        if (live := [each for on in harness.cell.residents.values() for each in on.values()]) and rng.random() < 0.45:
            harness.finish(gone := rng.choice([live[-1], rng.choice(live)]))
            stays[gone.id][-1] = harness.now.wall_s
        else:
            name = f"{rng.choice('xyz')}/j{number}"
            harness.run(key(name).name, namespace=key(name).namespace, kind="batch", resources={"cpu": 0.25})
            stays |= {each.id: [each.machine, each.job, harness.now.wall_s, None] for each in harness.live(name)}
    return stays


@pytest.mark.parametrize("seed", range(2))
def test_occupancy_neighbours_and_metering_agree_with_a_brute_force_count(store, seed):
    harness, rng = harness_on(store, policy="random"), random.Random(seed)
    stays, now = busy_years(harness, seed), harness.now.wall_s
    moments = [at + shift for _, _, at, _ in stays.values() for shift in (-0.5, 0.5)]
    for start, end in (sorted(rng.choices(moments, k=2)) for _ in range(15)):
        for host, to in product("ab", (start, end)):
            there = [n for n, (on, _, a, b) in stays.items() if on == host and a <= to and (b or now + 1) >= start]
            assert [each.assignment for each in ranges(store, machine=host, from_s=start, to_s=to)] == there
        seconds = dict.fromkeys("xyz", 0)
        for _, job, a, b in stays.values():
            seconds[job.namespace] += max(min(b or now, end) - max(a, start), 0)
        found = store.read(occupancy.metered, Selection(from_s=start, to_s=end), now)
        assert {e.namespace: e.cpu_milli for e in found} == pytest.approx({n: 250 * s for n, s in seconds.items() if s})
    shared = {
        (on, *job)
        for (on, job, a, b), (other_on, other, c, d) in product(stays.values(), repeat=2)
        if on == other_on and other.namespace == "x" != job.namespace and a < (d or now + 1) and c < (b or now + 1)
    }
    assert shared
    assert [each[:3] for each in store.read(occupancy.neighbours, "x", Selection()).values()] == sorted(shared)


def test_pages_join_up_even_when_rows_share_a_time(store):
    harness = harness_on(store, machine("a", 8, 64))
    harness.run(replicas=7)
    harness.run("more", replicas=4)
    for read, place, asked in (
        (occupancy.ranges, lambda row: PageCursor(row.opened, row.assignment), {"machine": "a"}),
        (history.listed, lambda row: PageCursor(row.at, row.seq), {}),
        (history.listed, lambda row: PageCursor(row.at, row.seq), {"job": "web"}),
    ):
        whole, paged = store.read(read, Selection(**asked)), []
        while page := store.read(read, Selection(**asked, limit=3, after=place(paged[-1]) if paged else None)):
            paged += page
        assert paged == whole
        assert len(whole) >= 7


def test_a_decision_says_where_what_was_asked_and_on_what_terms(store):
    harness = harness_on(store, machine("a", gpus=1, gpu_memory_bytes=2**34, region="r", zone="z1", physical_host="h7"))
    harness.run(resources={"cpu": 2, "memory": "1Gi", "gpu_memory": "4Gi"}, constraints=["zone in (z1, z2)"])
    harness.run("far", constraints=["zone in (z2, z3, z4)", "zone == z3 or zone == z4", "region != r"], replicas=3)
    placed, pending, *_ = store.read(history.listed, Selection())
    assert placed.site == ("r", "z1", "h7")
    assert placed.demand == (2000, 2**30, 0, 0, 2000, 2**30, 250, "zone in (z1, z2)")
    assert pending.site == (None, "z3,z4", None)
    assert [(each.want.zone, each.tasks) for each in store.read(history.unmet, Selection())] == [("z3,z4", 3)]


def test_a_range_closes_when_its_task_has_gone_and_not_when_it_is_told_to(store):
    harness = harness_on(store, machine("a"))
    harness.run("low", kind="batch", resources={"cpu": 4})
    harness.obey()
    harness.run("high", resources={"cpu": 4})
    assert [each.closed for each in ranges(store)] == [None, None]
    assert [release for _, release in store.read(history.preemptions, Selection())] == [None]
    harness.wait(5)
    harness.obey()
    assert [each.closed for each in ranges(store)] == [START + 5, None]
    ((victim, release),) = store.read(history.preemptions, Selection(machine="a"))
    assert (victim.grounds.by, release.at) == (key("high"), START + 5)
    there = [each for each in harness.decisions if each.assignment]
    assert {each.outcome for each in there} == {"placed", "preempted", "released"}
    assert [store.read(history.listed, Selection(machine=each)) for each in "ab"] == [there, []]


@pytest.mark.parametrize("ending", ["reports", "comes back empty", "is removed"])
def test_a_range_on_a_lost_machine_stays_open_until_the_task_is_known_to_be_gone_but_is_not_metered(store, ending):
    harness = harness_on(store, machine("a"), lost_after_s=4)
    harness.run(resources={"cpu": 1})
    (old,), running = harness.live(), Progress(phase=Phase.RUNNING)
    harness.handle(events.Connected(machine("b")))
    harness.silent.add("a")
    harness.wait(10)
    harness.restart()
    first = ranges(store, machine="a")[0]
    assert (harness.homes(), first.closed) == (["b"], None)
    assert START < first.released < START + 10
    assert store.read(occupancy.metered, Selection(), START + 10)[0].tasks == pytest.approx(10)
    if ending == "reports":
        harness.handle(events.Connected(machine("a"), [Report(old.id, running)]))
        assert ranges(store, machine="a")[0].closed is None
        harness.handle(events.StatusReported("a", [Report(old.id, running.ended(End.STOPPED))]))
    else:
        harness.handle(events.RemoveMachine("a") if ending == "is removed" else events.Connected(machine("a")))
    assert ranges(store, machine="a", from_s=START + 9)[0].closed == START + 10
    assert run_sql(store, "SELECT count(*) FROM strays") == 0


def test_a_clock_that_is_set_back_makes_no_range_of_negative_length(store):
    harness = harness_on(store)
    harness.run(kind="batch")
    harness.wall_at_start -= 3600
    harness.finish(harness.live()[0])
    assert [(each.opened, each.closed) for each in ranges(store)] == [(START, START)]


def test_a_namespace_does_not_inherit_the_record_of_an_earlier_one(store):
    harness = harness_on(store)
    harness.run(namespace="team")
    since = harness.cell.counters.revision + 1
    harness.run("later", namespace="team")
    asked = Selection(namespaces={"team": since})
    assert [each.job.name for each in store.read(history.listed, asked)] == ["later"]
    assert [each.job for each in store.read(occupancy.ranges, asked)] == ["later"]
    assert store.read(history.listed, Selection(namespaces={})) == []


def test_policy_versions_last_through_restarts_that_change_nothing(store):
    harness = harness_on(store)
    for policy in ("hybrid", "best-fit"):
        harness.seconds, harness.settings = harness.seconds + 100, structs.replace(harness.settings, policy=policy)
        harness.restart()
        begin_term(harness, "2.0")
    rows = history_rows.policy_versions(store.read(audit.terms))
    defaults = [(each.policy, each.live_from.timestamp() - START, each.release) for each in rows if each.is_default]
    assert defaults == [("hybrid", 0, "1.0"), ("best-fit", 200, "2.0")]
    assert [each.live_until for each in rows if each.policy == "random"] == [None]


def crowded_day(harness):
    harness.namespace(preemption_budget="100%")
    harness.run("low", kind="batch", replicas=7, resources={"cpu": 2})
    harness.obey()
    harness.store.put_checkpoint(checkpoint_of(harness.cell))
    harness.seconds += 60
    harness.restart()
    begin_term(harness)
    harness.run("high", replicas=2, resources={"cpu": 3})
    harness.obey()


def test_a_checkpoint_that_is_written_in_several_pieces_is_read_back_whole(store):
    harness = harness_on(store, machine("a", 4000, 4000))
    harness.run("many", replicas=2500)
    harness.handle(events.InventoryReported(Inventory("a", disk_bytes=1)))  # stored under another name
    store.put_checkpoint(taken := checkpoint_of(harness.cell))
    assert len(taken.records.assignments) == 2500
    assert store.read(recording.checkpoint_at, taken.records.counters.revision) == taken


@pytest.mark.parametrize("policy", ["hybrid", "round-robin", "random"])
def test_every_decision_is_reproduced_from_any_checkpoint(store, policy):
    crowded_day(harness := harness_on(store, policy=policy))
    made = [each for each in harness.decisions if each.scheduler]
    assert {each.outcome for each in made} == {"placed", "pending", "preempted"}
    for from_s in (None, START + 30):
        tally, differences = verified(harness, from_s=from_s)
        assert (tally.checked, differences) == (sum(each.at >= (from_s or 0) for each in made), [])


def test_another_policy_shows_what_would_have_changed(store):
    harness = harness_on(store, policy="best-fit")
    harness.run("one", kind="batch")
    harness.run("two", kind="batch")
    _, differences = verified(harness, policy="round-robin")
    assert [(each.job, each.machine, each.replayed_machine) for each in differences] == [("two", "a", "b")]


class Contrary:
    parts, version = ("row",), 1

    def __init__(self, sign):
        self.sign = sign

    def score(self, machines, task):
        return Scores(self.sign * machines.rows.astype(float)[:, None])


def test_a_policy_that_has_changed_is_detected_unless_it_says_so(store):
    harness = harness_on(store, policies={"mine": Contrary(1)}, policy="mine")
    harness.run(kind="batch")
    tally, (difference,) = verified(harness, {"mine": (changed := Contrary(-1))})
    assert (tally.different, difference.machine, difference.replayed) == (1, "a", "placed on b")
    changed.version = 2
    assert verified(harness, {"mine": changed})[0].outdated == 1


def test_a_decision_that_no_scheduler_made_is_detected(store):
    harness = harness_on(store)
    harness.run()
    run_sql(store, "DELETE FROM recording WHERE decision > 0")
    assert "does not show it being made" in verified(harness)[1][0].replayed


def export_and_delete(harness, save):
    harness.store.put_checkpoint(checkpoint_of(harness.cell))
    harness.seconds += 1000
    return sum(retention.export_and_delete(harness.store.engine, harness.now.wall_s - 500, save, harness.now.wall_s))


def test_old_rows_are_exported_before_they_go_and_open_ranges_stay(store):
    crowded_day(harness := harness_on(store))
    files, before, stays = {}, store.read(history.listed, Selection()), ranges(store)
    export_and_delete(harness, files.__setitem__)

    def exported(table):
        return [json.loads(line) for name, text in files.items() if f"/{table}-" in name for line in text.splitlines()]

    kept, still_open = store.read(history.listed, Selection()), [each for each in stays if not each.closed]
    assert ranges(store) == still_open
    assert {each.assignment for each in kept} == {each.assignment for each in still_open}
    assert sorted([row["id"] for row in exported("placement_decisions")] + [e.id for e in kept]) == [
        e.id for e in before
    ]
    assert len(exported("occupancy")) == len(stays) - len(still_open) > 0
    harness.run("next", kind="batch")
    assert (verified(harness)[0].checked, verified(harness)[1]) == (1, [])
    assert store.read(retention.whole_from) == START + 60
    for each in (kept[0], harness.decisions[-1]):
        with pytest.raises(StoreError, match="append-only"):
            run_sql(store, f"DELETE FROM placement_decisions WHERE seq = {each.seq}")


def test_nothing_is_deleted_that_could_not_be_saved(store):
    def full(name, content):
        raise OSError

    crowded_day(harness := harness_on(store))
    with pytest.raises(OSError):  # noqa: PT011
        export_and_delete(harness, full)
    assert store.read(history.listed, Selection()) == harness.decisions


def test_nothing_is_deleted_that_a_webhook_has_yet_to_get(store):
    harness = harness_on(store)
    harness.handle(events.PutWebhook(Webhook(name="billing", sealed_url=b"", sealed_key=b"")))
    crowded_day(harness)
    export_and_delete(harness, lambda *_: None)
    assert store.read(history.between, 0) == harness.decisions
    harness.handle(events.WebhookDelivered(harness.cell.webhooks["billing"], harness.cell.counters.decision))
    export_and_delete(harness, lambda *_: None)
    assert len(store.read(history.between, 0)) < len(harness.decisions)


def test_a_namespace_may_refuse_what_could_never_run_but_not_for_a_machine_that_is_away(store):
    harness = harness_on(store, machine("a"), machine("g", gpus=1))
    harness.namespace(refuse_infeasible=True)
    harness.handle(events.Cordon(["g"]))
    harness.run("patient", resources={"gpu": 1})
    with pytest.raises(events.RefusedError, match="huge could never run.*not enough GPU"):  # noqa: RUF043
        harness.handle(events.Submit([job_spec("fine"), job_spec("huge", resources={"gpu": 2})]))
    harness.settle()
    assert list(harness.cell.jobs) == [key("patient")]
    assert store.refusal(key("huge"), 0).outcome == "rejected_infeasible"


def test_scaling_an_infeasible_job_is_refused_and_counts_as_all_its_tasks(store):
    harness = harness_on(store)
    harness.namespace(refuse_infeasible=True)
    harness.run(replicas=0, resources={"cpu": 50})
    for _ in range(2):
        with pytest.raises(events.RefusedError, match="could never run"):
            harness.handle(events.Scale(key("web"), 40))
    harness.settle()
    assert [(each.want.refused, each.tasks) for each in store.read(history.unmet, Selection())] == [(True, 40)]


def test_a_decision_cannot_be_replaced(store):
    harness_on(store).run()
    again = "INTO placement_decisions SELECT * FROM placement_decisions"
    is_sqlite = store.engine.name == "sqlite"
    with pytest.raises(StoreError, match="append-only"):
        run_sql(store, f"REPLACE {again}" if is_sqlite else f"INSERT {again} ON CONFLICT (seq) DO UPDATE SET job = ''")
