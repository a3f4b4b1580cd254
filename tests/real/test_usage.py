"""Advice and rebalancing through the commands, on a real master with fake machines."""

import json
import ssl
import time

import httpx
import pytest

from packhorse.client import Sample, Size
from packhorse.model.quantities import GIB, MIB
from tests.rigs.real import packhorse, until

QUICK = {"command": "serve", "stop_delay": "0s"}


@pytest.fixture
def cell(own_cell):
    own_cell.start_master("--usage-every", "1s", "--lend-after", "2s")
    joining = "--join", own_cell.url, "--token-file", own_cell.home / "join-token"
    own_cell.spawn("fleet", "sim", "agents", *joining, "--count", 3, "--cpu", 4, "--memory", "8Gi", "--zones", 1)
    until(lambda: sum(each.connected for each in own_cell.client.machines()) == 3, 60)
    return own_cell


def two_days_of(cpu_milli, memory_bytes):
    return [Sample(time.time() - 3600 * hour, 3600, cpu_milli, memory_bytes) for hour in range(1, 49)]


def scatter(cell, **fields):
    """A small job on each machine."""
    names = [each.name for each in cell.client.machines()]
    for number, name in enumerate(names):
        others = [each for each in names if each != name]
        cell.client.cordon(*others)
        cell.client.submit(QUICK | {"name": f"job{number}", "resources": {"cpu": 1, "memory": "1Gi"}} | fields)
        cell.tasks(f"job{number}")
        cell.client.cordon(*others, undo=True)
    for number in range(len(names)):
        cell.client.wait(f"job{number}", timeout_s=60)


def test_usage_shows_jobs_and_the_cell(cell):
    cell.client.seed("padded", two_days_of(200, 500 * MIB))
    asks = {"priority": "production", "resources": {"cpu": 3, "memory": "2Gi"}}
    cell.client.submit(QUICK | asks | {"name": "padded", "replicas": 2, "sizing": "declared"})
    cell.client.submit(QUICK | {"name": "new", "constraints": ["machine = " + cell.tasks("padded")[0].machine]})
    until(lambda: all(each.now and each.now.tasks == each.tasks for each in cell.client.usage()))
    until(lambda: cell.client.job_usage("padded").lent.cpu_milli, 60)
    report = json.loads(cell.cli("usage", "--json").stdout)
    new, padded = report["jobs"]
    assert (new["basis"], new["charge"]) == ("learning", new["request"])
    assert (padded["reason"], padded["suggested"]) == ("declared", {"cpu_milli": 200, "memory_bytes": 576 * MIB})
    assert padded["kept"]["cpu_milli"] + padded["lent"]["cpu_milli"] == 3000
    totals, savings = report["cell"]["totals"], report["cell"]["savings"]
    assert totals["requested"] == totals["allocated"] == {"cpu_milli": 6100, "memory_bytes": 4 * GIB + 128 * MIB}
    assert 0 < totals["used"]["cpu_milli"] < 6100
    assert (len(savings["idle"]), savings["needed_as_charged"], savings["needed_as_suggested"]) == (1, 2, 1)
    shown = cell.cli("usage").stdout
    assert all(each in shown for each in ("0.2/576Mi", "1 idle now", "1 fewer machine", "the goal is 99.9%"))

    lender = until(lambda: [each for each in cell.client.machines() if each.lent.cpu_milli])[0]
    assert lender.free_for_production.cpu_milli <= 1000
    assert lender.free.cpu_milli - lender.lent.cpu_milli in (900, 1000)
    assert "FREE FOR PRODUCTION" in cell.cli("machines").stdout
    trust, token = ssl.create_default_context(cafile=cell.home / "ca.pem"), {"Authorization": f"Bearer {cell.token}"}
    metrics = httpx.get(cell.url + "/metrics", headers=token, verify=trust, trust_env=False).text
    assert 'packhorse_allocated{resource="cpu_cores"} 6.1' in metrics
    assert 'packhorse_compliance_goal_ratio{resource="cpu"} 0.999\n' in metrics

    assert 'packhorse_headroom_ratio{resource="cpu"} 1.0\n' in metrics
    assert cell.client.compliance().cpu.met

    cell.stop("padded", "new")
    assert cell.client.cell_usage().totals.used == Size(0, 0)


def test_a_team_sees_its_own_jobs_and_not_the_cell(own_cell):
    own_cell.start_master()
    own_cell.grant("team")
    own_cell.client.submit(QUICK | {"name": "ours", "namespace": "team"}, QUICK | {"name": "theirs"})
    own_cell.client.seed("theirs-to-come", two_days_of(1, 1))
    settings = own_cell.directory / "team.toml"
    own_cell.cli("token", "create", "team", "--role", "viewer", "-n", "team", "--out", settings)
    report = json.loads(packhorse("usage", "--json", env={"PACKHORSE_CONFIG": str(settings)}).stdout)
    assert ([each["name"] for each in report["jobs"]], report["cell"]) == (["ours"], None)
    assert "theirs-to-come" in own_cell.cli("usage").stdout


def test_rebalancing_is_previewed_then_applied_and_then_finds_nothing(cell):
    scatter(cell)
    preview = cell.cli("rebalance").stdout
    assert all(each in preview for each in ("would make 2 moves", "to empty a machine", "would empty 2 machines"))
    assert len(cell.client.cell_usage().savings.could_be_emptied) == 2
    assert not cell.client.rebalance_status().moves
    assert not cell.client.rebalance("spread", "hot").moves

    ran = cell.cli("rebalance", "--apply", "--wait", "--json")
    plan = json.loads(ran.stdout)
    assert (ran.returncode, len(plan["moves"]), plan["not_made"]) == (0, 2, [])
    assert sorted(each.tasks for each in cell.client.machines()) == [0, 0, 3]
    move = plan["moves"][0]
    assert f"moved from {move['source']} to {move['target']}, to empty" in cell.cli("why", move["job"]).stdout
    assert "nothing to move" in cell.cli("rebalance").stdout


def test_a_round_is_shown_while_it_lasts_and_cancelling_leaves_what_has_begun(cell):
    scatter(cell, stop_delay="5m", ports={"http": {}})  # so that an old attempt is slow to go
    ran = cell.cli("rebalance", "--apply", "--timeout", "1s")
    assert (ran.returncode, "The round goes on" in ran.stderr) == (1, True)
    move = until(lambda: cell.client.rebalance_status().under_way)[0]
    assert f"being moved here from {move.source}" in cell.cli("status", move.job).stdout
    assert "2 moves under way" in cell.cli("rebalance").stdout
    assert "under way, which will go on" in cell.cli("rebalance", "--cancel").stdout
    assert "choose from blocked, hot" in cell.cli("rebalance", "--only", "empty,cold").stderr
