import json
from pathlib import Path

from tests.rigs.real import packhorse, until


def test_compact_finds_the_fewest_machines_for_each_policy(tmp_path):
    machines, tasks = tmp_path / "m.csv", tmp_path / "t.csv"
    machines.write_text("name,cpu_milli,memory_mib\n" + "".join(f"m{n},4000,4096\n" for n in range(3)))
    tasks.write_text("name,cpu_milli,memory_mib\n" + "".join(f"t{n},1500,1\n" for n in range(21)))
    files = ("--machines", machines, "--tasks", tasks)
    found = json.loads(packhorse("sim", "compact", *files, "--seeds", "3", "--json").stdout)
    assert [(each["policy"], each["machines"], each["trials"]) for each in found] == [
        (name, 11, [11] * 3) for name in ("hybrid", "best-fit")
    ]
    tasks.write_text("name,cpu_milli,memory_mib\nhuge,5000,1\n")
    refused = packhorse("sim", "compact", *files)
    assert (refused.returncode, "fit on none" in refused.stderr) == (1, True)


def test_fake_agents_join_a_real_master_that_can_be_tainted_drained_and_asked_why(own_cell):
    cell = own_cell
    cell.start_master()
    cell.spawn(
        "fleet",
        "sim",
        "agents",
        "--join",
        cell.url,
        "--token-file",
        cell.home / "join-token",
        "--count",
        "12",
        "--zones",
        "2",
    )
    until(lambda: sum(each.connected for each in cell.client.machines()) == 12)
    assert cell.cli("taint", "fake-0", "broken").returncode == 0
    cell.client.submit({"name": "web", "replicas": 4, "command": "x", "resources": {"cpu": 20}})
    assert cell.client.wait("web", timeout_s=30).state == "running"
    why = cell.cli("why", "web/1").stdout
    assert all(
        words in why for words in ("1  tainted with broken", "best for zone spread", "chosen", "runner-up", "fit")
    )
    busy = [each for each in cell.client.machines() if each.tasks]
    assert [(each.free.cpu_milli, each.stranded.cpu_milli) for each in busy] == [(12_000, 12_000)] * 4
    assert cell.cli("drain", busy[0].name).returncode == 0
    until(lambda: not next(each for each in cell.client.machines() if each.name == busy[0].name).tasks)


def test_a_policy_from_another_package_is_found_through_its_entry_point(tmp_path):
    (tmp_path / "roomiest-1.dist-info").mkdir()
    (tmp_path / "roomiest-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: roomiest\nVersion: 1\n")
    (tmp_path / "roomiest-1.dist-info" / "entry_points.txt").write_text(
        "[packhorse.policies]\nroomiest = roomiest:Roomiest\n"
    )
    (tmp_path / "roomiest.py").write_text(
        Path("docs/scheduling.md").read_text().split("```python\n")[1].split("```")[0]
    )
    scenario = {
        "until": "1m",
        "machines": [{"name": name, "cpu": 4, "memory": size} for name, size in (("small", "1Gi"), ("large", "9Gi"))],
        "events": [{"at": "0s", "run": {"name": "web", "command": "x", "policy": "roomiest"}}],
    }
    ran = packhorse("sim", "run", "-", "--json", input=json.dumps(scenario), env={"PYTHONPATH": str(tmp_path)})
    assert [(each["machine"], each["policy"]) for each in json.loads(ran.stdout)["decisions"]] == [
        ("large", "roomiest@1")
    ]
