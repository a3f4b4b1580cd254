"""`sim replay` plays tasks that come and go."""

import csv
import json
import math
import random
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from packhorse.cli.sim.replay import replay
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.trace import TimedTask, TraceTask, read_timed_tasks
from packhorse.model.job import Resources
from packhorse.model.settings import Settings
from packhorse.sim.experiments.churn import play
from packhorse.sim.experiments.machine_time import machines_over_time, summarise
from tests.rigs.harness import machine
from tests.rigs.real import packhorse

HOUR = 3600


def trace_of(*rows):
    return [TimedTask(TraceTask(f"t{n}", Resources(cpu * 1000)), "", *times) for n, (cpu, *times) in enumerate(rows)]


def replayed(trace, machines=2, cpu=4, *, rebalance=False):
    cell = [machine(f"m{n}", cpu) for n in range(machines)]
    stays = play(cell, trace, Settings(), seed=1, rebalance=rebalance)
    return stays, summarise("", trace, stays, machines_over_time(cell, trace, stays))


def test_departures_come_first_and_a_task_that_fits_nowhere_is_dropped():
    stays, summary = replayed(trace_of((4, HOUR, math.inf), (4, 0, HOUR), (1, 10, 20), (0, 2 * HOUR, 2 * HOUR)), 1)
    assert stays == [(0, "m0", HOUR, 2 * HOUR), (1, "m0", 0, HOUR), (3, "m0", 2 * HOUR, 2 * HOUR)]
    assert (summary.dropped, summary.moves, summary.machine_hours, summary.bound_machine_hours) == (1, 0, 2, 2)


def test_rebalancing_empties_a_machine_and_the_task_is_placed_all_its_life():
    trace = trace_of((3, 0, HOUR), (1, 0, 10 * HOUR), (1, 1, 10 * HOUR))
    assert replayed(trace)[1].machine_hours == 20
    stays, summary = replayed(trace, rebalance=True)
    assert (summary.moves, summary.machine_hours) == (1, pytest.approx(11, abs=0.1))
    assert sum(each.to_s - each.from_s for each in stays) == sum(each.leaves_s - each.arrives_s for each in trace)


def bursts(seed):
    rng = random.Random(seed)
    starts = sorted(burst * 12 * HOUR + rng.randrange(HOUR) for burst in range(6) for _ in range(150))
    return [
        (rng.choice([1, 1, 2, 4]), at, at + rng.randrange(60, 99 * HOUR if rng.random() < 0.04 else HOUR))
        for at in starts
    ]


def test_few_moves_bring_bursty_work_near_the_bound_without_a_look_at_the_future():
    rows = bursts(0)
    (_, fixed), (stays, moving) = (replayed(trace_of(*rows), 20, 16, rebalance=each) for each in (False, True))
    assert moving.machine_hours < 1.15 * moving.bound_machine_hours < 0.8 * fixed.machine_hours
    assert moving.moves < 20 + 0.15 * len(rows)
    cut = 30 * HOUR
    other = [(cpu, arrives, min(leaves, cut + 1)) for cpu, arrives, leaves in rows if arrives < cut]
    again, _ = replayed(trace_of(*other), 20, 16, rebalance=True)
    assert {each[:3] for each in stays if each.from_s < cut} == {each[:3] for each in again if each.from_s < cut}


def test_a_task_that_leaves_before_it_arrives_is_refused_with_its_line(tmp_path):
    (tmp_path / "t.csv").write_text("name,cpu_milli,memory_mib,arrives_s,leaves_s\na,1,1,0,\nb,1,1,9,8\n")
    with pytest.raises(InvalidInputError, match=r"t.csv:3.*leaves before it arrives"):
        read_timed_tasks(tmp_path / "t.csv")


@pytest.fixture
def files(tmp_path):
    (tmp_path / "m.csv").write_text("name,cpu_milli,memory_mib\na,4000,4096\nb,4000,4096\n")
    rows = "=x,web,1000,1,1700000000,1700003600\ny,web,1000,1,1700000000,1700007200\nz,big,9000,1,1700000001,\n"
    (tmp_path / "t.csv").write_text("name,job,cpu_milli,memory_mib,arrives_s,leaves_s\n" + rows)
    return "--machines", str(tmp_path / "m.csv"), "--tasks", str(tmp_path / "t.csv")


def test_the_command_writes_stays_and_a_chart_and_spares_its_inputs(files, tmp_path):
    out, chart = tmp_path / "stays.csv", tmp_path / "chart.svg"
    shown = (
        CliRunner().invoke(replay, [*files, "--out", str(out), "--chart", str(chart)], catch_exceptions=False).output
    )
    assert "3 tasks on 2 machines, over 2h" in shown
    assert "dropped most from: big (1)" in shown
    assert list(csv.reader(out.read_text().splitlines())) == [
        ["task", "machine", "from_s", "to_s"],
        ["'=x", "a", "1700000000", "1700003600"],
        ["y", "a", "1700000000", "1700007200"],
    ]
    assert len(ElementTree.parse(chart).findall("{*}polyline")) == 2
    assert CliRunner().invoke(replay, [*files, "--out", files[-1]]).exit_code == 2


@pytest.mark.real
def test_the_command_compares_policies(files):
    found = json.loads(packhorse("sim", "replay", *files, "--policy", "hybrid", "--policy", "e-pvm", "--json").stdout)
    assert [(each["policy"], each["machine_hours"]) for each in found] == [("hybrid", 2), ("e-pvm", 3)]


def test_a_misspelt_column_of_departures_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("name,cpu_milli,memory_mib,arrives_s,leave_s\na,1,1,0,9\n")
    with pytest.raises(InvalidInputError, match="the header lacks leaves_s"):
        read_timed_tasks(tmp_path / "t.csv")


SIZES = {
    "any size": lambda rng: Resources(
        cpu := round(min(rng.lognormvariate(8.7, 0.8), 60_000)), cpu * rng.randint(2**20, 2**22)
    ),
    "large and awkward": lambda rng: Resources(rng.choice([13, 19, 24, 29]) * 1000),
    "fractions of GPUs": lambda rng: Resources(2000, gpu_milli=rng.choice([250, 300, 500, 700, 1000])),
}


@pytest.mark.parametrize("kind", SIZES)
def test_the_default_policy_keeps_up_with_best_fit_on_sizes_that_suit_no_rule(kind):
    rng, cell = random.Random(0), [machine(f"m{n}", 64, 256, gpus=4 * ("GPU" in kind)) for n in range(90)]
    trace = [TimedTask(TraceTask("", SIZES[kind](rng)), "", n, n + 1 + rng.randrange(200)) for n in range(900)]
    counts = (
        machines_over_time(cell, trace, play(cell, trace, Settings(policy=each), seed=1, rebalance=False))
        for each in ("hybrid", "best-fit")
    )
    hybrid, best_fit = (each.hours(each.in_use) for each in counts)
    assert hybrid < 1.05 * best_fit
