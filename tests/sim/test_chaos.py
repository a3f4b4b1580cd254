"""Runs a quick set of chaos seeds, and plants faults to prove that a seed can fail."""

import inspect
import re
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner

from packhorse.cell import charge
from packhorse.cell.cell import Cell
from packhorse.cli.sim.chaos import _as_yaml
from packhorse.cli.sim.commands import sim
from packhorse.control.election import Election
from packhorse.control.external.mirror import Mirror
from packhorse.control.machines.liveness import Liveness
from packhorse.control.placement.placing import Placer
from packhorse.control.reconcilers import rolling
from packhorse.control.reconcilers.trial import TrialReplacer
from packhorse.control.transaction import slices
from packhorse.formats.scenario.reading import read_scenario
from packhorse.plugins import Policies
from packhorse.sim.chaos import reproduction, try_seed
from packhorse.sim.invariants.placement import BrokenInvariantError
from packhorse.sim.scenario_generator import generate_scenario
from packhorse.sim.world import World
from packhorse.store import committing, feed, writing
from packhorse.supervisor import shortage
from packhorse.supervisor.supervisor import Supervisor
from tests.rigs.real import packhorse

pytestmark = pytest.mark.chaos

# Each is an edit to the production code: where, what, to what, and how it must show.
PLANTED = {
    "no fence at the database": (
        committing,
        "_advance",
        "_ADVANCE",
        "text(_ADVANCE.text.partition(' WHERE')[0])",
        "a deposed master has committed|UNIQUE constraint failed: recording.revision|is append-only",
    ),
    "no fence at agents": (Supervisor, "apply_order", "< self.fence", "< (0, 0)", "ran twice|stuck|runs the|disagrees"),
    "no whole set": (
        Supervisor,
        "apply_order",
        "if each not in wanted",
        "if False",
        "runs the assignments|disagrees|over its|ranges open",
    ),
    "a dead shard that is held against its machines": (
        Liveness,
        "links_lost",
        "self._heard_s[name] = back_by_s",
        "self.disconnected(name)",
        "is blamed for the silence of its shard",
    ),
    "a drained machine whose tasks are not examined": (
        Cell,
        "_put_machine",
        "self.jobs[assignment.job].tallies.touch(assignment.task)",
        "pass",
        "is out of date|should have been stopped",
    ),
    "no at_most_once": (Cell, "given_up", " and not spec.at_most_once", "", "is at_most_once"),
    "no wait for the lease": (Election, "may_take", ">= LEASE_S", ">= 0.1", "two masters hold the lease"),
    "a gap in the feed": (feed, "statements", "in batch.changes", "in batch.changes[:-1]", "standby|KeyError"),
    "a scheduler that places nothing": (Mirror, "waiting", "not wanted.tasks", "True", "leaves it behind"),
    "a version that spreads while on trial": (
        TrialReplacer,
        "_choose_versions",
        "result.on_fallback = good",
        "result.on_fallback = []",
        "got a version that is on trial",
    ),
    "room that is not held": (Placer, "keep_places", "if not tasks:", "if True:", "has given up its room"),
    "retries that stay where they failed": (
        Placer,
        "retry_elsewhere",
        "verify(ctx.cell, plan).accepted",
        "[]",
        "is tried again on",
    ),
    "a database that is charged its use": (charge, "can_move", "return ", "return True or ", "is charged less"),
    "no idempotency records": (
        writing,
        "_puts",
        "for change in changes:",
        "for change in (each for each in changes if KINDS[type(each)].tag != 'Receipt'):",
        "idempotency records differ|carried out again",
    ),
}
REGRESSIONS = Path(__file__).with_name("regressions")
FIRST_SEEDS = {"no at_most_once": 4}  # to save a long search


def plant(monkeypatch, owner, name, old, new):
    function = getattr(owner, name)
    source, scope = textwrap.dedent(inspect.getsource(function)), {}
    assert old in source
    exec(source.replace(old, new), vars(sys.modules[function.__module__]), scope)
    monkeypatch.setattr(owner, name, scope[name])


def first_failure(first_seed=1):
    return next(trial for trial in map(try_seed, range(first_seed, 200)) if trial.fault)


def test_the_quick_seeds_pass():
    done = packhorse("sim", "chaos", "--seeds", "1-16")
    assert (done.returncode, done.stdout[:15]) == (0, "16 seeds passed"), done.stderr + done.stdout


@pytest.mark.parametrize("seed", range(201, 205))
def test_a_seed_passes_when_every_slice_is_tiny(seed, monkeypatch):
    monkeypatch.setattr(rolling, "TASKS_IN_A_TURN", 2)
    monkeypatch.setattr(slices, "SLICE_TASKS", 3)
    assert try_seed(seed).fault == ""


@pytest.mark.parametrize("path", sorted(REGRESSIONS.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_regression_scenario_keeps_every_invariant(path):
    world = World(read_scenario(path, Policies()), Policies(), replays=True)
    world.run()
    assert not any(world.cell.residents.values())


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_caught(monkeypatch, fault):
    *edit, symptom = PLANTED[fault]
    plant(monkeypatch, *edit)
    assert re.search(symptom, first_failure(FIRST_SEEDS.get(fault, 1)).fault)


def test_a_wrong_order_of_eviction_is_caught(monkeypatch):
    """Few seeds run out of memory with every task within its request, so this uses a fixed scenario."""
    plant(monkeypatch, shortage, "_eviction_order", "stays,", "not stays,")
    with pytest.raises(BrokenInvariantError, match="was evicted before a task that can"):
        World(read_scenario(REGRESSIONS / "lost-bet-on-memory.yaml", Policies()), Policies()).run()


def test_a_failing_seed_gives_a_shorter_scenario_with_the_same_failure(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        plant(patch, *PLANTED["no wait for the lease"][:-1])
        scenario = reproduction(trial := first_failure(), within_s=60)
        (path := tmp_path / "failing.yaml").write_text(_as_yaml(scenario))
        assert f"at {trial.at}: {trial.fault}" in str(CliRunner().invoke(sim, ["run", str(path)]).exception)
    assert len(scenario["events"]) < len(generate_scenario(trial.seed)["events"]) / 2
    assert CliRunner().invoke(sim, ["run", str(path)]).exit_code == 0
