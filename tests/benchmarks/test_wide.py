"""The wide benchmark, on a few rows at a tiny scale."""

import json

import pytest

from benchmarks.wide import harness, report
from benchmarks.wide.__main__ import main
from benchmarks.wide.figures import Cost, Result
from benchmarks.wide.interfaces import Call
from benchmarks.wide.layouts import BARE
from benchmarks.wide.row import Action, Row
from benchmarks.wide.rows import ROWS


@pytest.mark.real
def test_rows_get_their_figures_in_every_interface(capsys):
    status = main(["--scale", "0.01", "--json", "--only", "submit many small", "--only", "submit jobs that have not"])
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(each["interface"], each["error"]) for each in rows] == [("cli", None), ("sdk", None), ("api", None)] * 2
    for cost in (each[size] for each in rows for size in ("usual", "tenfold")):
        assert min(cost["caller_cpu_s"], cost["wall_s"], cost["longest_wait_s"]) > 0
    assert all(each["caller_growth"] > 0 for each in rows)
    assert rows[-1]["tenfold"]["master_cpu_s"] > 0
    assert status == any(each["grows_too_much"] for each in rows)


@pytest.mark.real
def test_a_row_whose_action_did_not_do_its_work_fails():
    def lists_nothing(cell, size):
        yield Action(Call(sdk=lambda sdk: sdk.jobs()), shows=["web"])

    def changes_nothing(cell, size):
        yield Action(Call(sdk=lambda sdk: sdk.jobs()), check=cell.client.machines)

    rows = [Row("test", each.__name__, 1, "jobs", BARE, ["sdk"], each) for each in (lists_nothing, changes_nothing)]
    lists, changes = harness.run(rows, ["sdk"])
    assert "the reply lacks 1 words, such as web" in lists.error
    assert "check failed" in changes.error


def test_the_table_marks_steep_growth_and_long_waits(capsys):
    usual = Cost(runs=1, master_cpu_s=0.1, master_noise_s=0.01, caller_cpu_s=0.1, wall_s=1, longest_wait_s=0.01)
    linear = Result(ROWS[0], "sdk", 1, usual, Cost(1, 1.0, 0.01, 1.0, 10, 0.01))
    steep = Result(ROWS[0], "api", 1, usual, Cost(1, 1.4, 0.01, 1.0, 10, 0.25))
    report.print_table([linear, steep])
    marked = [line for line in capsys.readouterr().out.splitlines() if "!" in line]
    assert len(marked) == 1
    assert "14.0 !" in marked[0]
    assert "10 / 250 !" in marked[0]
    assert (linear.grows_too_much, steep.grows_too_much) == (False, True)
