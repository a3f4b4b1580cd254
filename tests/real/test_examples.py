"""The examples that need no image, run as they are. The GPUs are declared, and no task touches one."""

import os
import subprocess
import sys

import pytest

from tests.rigs.real import RealCell, until


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    with RealCell(tmp_path_factory.mktemp("examples")) as cell:
        cell.start_master()
        cell.start_agents("g1", "g2", arguments=("--gpus", "2"))
        cell.need_python()
        yield cell


def test_the_pipeline_runs_stage_by_stage(cell):
    assert cell.cli("run", "examples/pipeline.yaml", "--wait").returncode == 0
    last = cell.client.why("transform", 5).tasks[0].decisions[-1]
    placed = next(each for each in cell.client.why("report", 0).tasks[0].decisions if each.outcome == "placed")
    assert (last.outcome, last.at <= placed.at, cell.output("report")) == ("released", True, "the report is ready\n")


def test_the_gang_trains_with_a_device_for_each_rank(cell):
    assert cell.cli("run", "examples/training.yaml", "--wait").returncode == 0
    tasks = cell.client.status("training").tasks
    assert len({(each.machine, *each.gpus) for each in tasks}) == 4
    for each in tasks:
        assert cell.output("training", each.index) == f"rank {each.index} on GPU {each.gpus[0]}: weight 3.000\n"


def program(cell, name, *token):
    """An example's command, and the environment that gives it a token."""
    settings = cell.directory / f"{name}.toml" if token else cell.home / "client.toml"
    assert not token or cell.cli("token", "create", *token, "--role", "scheduler", "--out", settings).returncode == 0
    return [sys.executable, f"examples/{name}.py"], {"PACKHORSE_CONFIG": str(settings)}


def output_of(command, env):
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_custom_scheduler_goes_by_price_and_says_why_it_waits(cell):
    cell.start_agents("cheap", arguments=("--label", "price=0.1"))
    job = {"kind": "batch", "command": "sleep 600", "scheduler": "thrifty", "resources": {"cpu": 3}}
    cell.client.submit(job | {"name": "keen", "replicas": 3}, job | {"name": "mean", "labels": {"max_price": "0.05"}})
    assert "thrifty" in cell.cli("why", "keen").stdout
    command, env = program(cell, "scheduler", "thrifty", "--whole-cell")
    cell.spawn("thrifty", program=command, env=env)
    assert [each.machine == "cheap" for each in cell.tasks("keen", count=3)] == [True, True, False]
    until(lambda: "its max_price is 0.05" in cell.client.status("mean").tasks[0].reason)
    assert "thrifty" in cell.cli("why", "keen/0").stdout
    assert cell.cli("stop", "keen", "--wait").returncode == 0
    cell.kill("thrifty")


def test_the_framework_renders_every_frame(cell):
    frames = output_of(*program(cell, "framework", "render", "-n", "default"))
    assert frames == "".join(f"rendered frame {number}\n" for number in range(12))


def test_the_vm_client_starts_migrates_and_releases(cell):
    first, second, moved, _ = output_of(*program(cell, "vms")).splitlines()
    hosts = first.removeprefix("start db/0 on "), second.removeprefix("start db/1 on "), moved.split()[-1]
    assert (sorted(hosts), moved.split()[:2]) == (["kvm-0", "kvm-1", "kvm-2"], ["migrate", "db/0"])
    stays = [each for host in hosts for each in cell.client.history.occupancy(machine=host)]
    assert [(each.job, each.closed is not None) for each in stays] == [("db", True)] * 3


def test_a_nomad_job_runs_as_it_is(cell):
    assert cell.cli("run", "examples/imports/regions.nomad.hcl", "--wait").returncode == 0
    assert [cell.output("regions", task) for task in (0, 1)] == ["NORTH\n", "SOUTH\n"]
