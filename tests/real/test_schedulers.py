"""Schedulers as processes of their own."""

import random
import time
from collections import Counter

from tests.rigs.real import until

ROUNDS, ROOM = 6, 8


def test_three_schedulers_race_for_the_last_room_and_are_killed_at_random(own_cell):
    cell, chance, env = own_cell, random.Random(9), {"PACKHORSE_CONFIG": str(own_cell.home / "client.toml")}
    cell.start_master()
    cell.start_agents("m1", "m2")
    names = {"one": "red", "two": "red", "three": "blue"}  # two replicas of one scheduler, and a rival

    def start(process):
        cell.spawn(process, "scheduler", "--name", names[process], env=env)

    for process in names:
        start(process)
    until(lambda: sum(each.replicas for each in cell.client.schedulers()) == 3, 90)
    job = {"kind": "batch", "command": "sleep 0.3", "resources": {"cpu": 16 / ROOM}, "replicas": 3}
    jobs = {f"j{number}": ("red", "blue")[number % 2] for number in range(ROUNDS * 4)}
    for at in range(0, len(jobs), 4):
        cell.client.submit(*(job | {"name": name, "scheduler": jobs[name]} for name in list(jobs)[at : at + 4]))
        time.sleep(chance.uniform(0, 0.6))
        cell.kill(victim := chance.choice(list(names)))
        start(victim)
    assert {cell.client.wait(name, timeout_s=90).state for name in jobs} == {"succeeded"}

    decisions = sorted(cell.client.history.decisions(), key=lambda each: each.seq)
    placed = [each for each in decisions if each.outcome == "placed"]
    assert Counter((each.job, each.task) for each in placed) == {(name, task): 1 for name in jobs for task in range(3)}
    assert all(each.scheduler == jobs[each.job] for each in decisions if each.outcome != "released")
    homes, held, most = {(each.job, each.task): each.machine for each in placed}, Counter(), 0
    for each in (each for each in decisions if each.outcome != "pending"):
        held[homes[each.job, each.task]] += 1 if each.outcome == "placed" else -1
        most = max(most, *held.values())
    assert most == ROOM / 2


def test_a_scheduler_outlasts_its_master(own_cell):
    cell = own_cell
    cell.start_master()
    cell.start_agents("m1")
    cell.spawn("far", "scheduler", "--name", "far", env={"PACKHORSE_CONFIG": str(cell.home / "client.toml")})
    job = {"command": "sleep 600", "scheduler": "far", "stop_grace": "1s", "resources": {"cpu": 6}}
    cell.client.submit(job | {"name": "low", "priority": 0})
    cell.tasks("low")
    cell.kill("master")
    cell.start_master()
    cell.client.submit(job | {"name": "high"})
    cell.tasks("high")
    assert "by preempting 1 task" in cell.cli("why", "high/0").stdout
    assert cell.cli("history", "verify").returncode == 0
