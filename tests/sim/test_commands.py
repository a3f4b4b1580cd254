import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.rigs.real import packhorse, until


@pytest.mark.real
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


@pytest.mark.real
def test_a_policy_from_another_package_is_found_through_its_entry_point(tmp_path):
    (tmp_path / "roomiest-1.dist-info").mkdir()
    (tmp_path / "roomiest-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: roomiest\nVersion: 1\n")
    (tmp_path / "roomiest-1.dist-info" / "entry_points.txt").write_text(
        "[packhorse.policies]\nroomiest = roomiest:Roomiest\n"
    )
    (tmp_path / "roomiest.py").write_text(
        Path("docs/concepts/scheduling.md").read_text().split("```python\n")[1].split("```")[0]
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


@pytest.mark.real
def test_compact_shows_what_each_way_of_sharing_less_costs(tmp_path):
    machines, tasks, chart = tmp_path / "m.csv", tmp_path / "t.csv", tmp_path / "chart.svg"
    machines.write_text("name,cpu_milli,memory_mib\nm,4000,4096\n")
    # Each service keeps 585 of its 3,000 milli-cores, which leaves room for one batch task beside it.
    rows = [f"s{n},3000,1,LS,shop,500" for n in range(5)] + [f"b{n},3000,1,batch,<lab>," for n in range(5)]
    tasks.write_text("\n".join(["name,cpu_milli,memory_mib,qos,tenant,cpu_used_milli", *rows]))
    files = ("--machines", machines, "--tasks", tasks, "--seeds", "1")
    found = json.loads(packhorse("sim", "compact", *files, "--experiment", "all", "--chart", chart, "--json").stdout)
    shown = {each["arrangement"]: (each["machines"], each["extra_percent"]) for each in found}
    assert shown.pop("one shared cell") == (5, 0)
    assert all(5 <= shown.pop(f"split into {cells} cells")[0] < 10 for cells in (2, 5))
    apart = ("production apart from batch", "2 large tenants apart", "split into 10 cells", "without reclamation")
    assert shown == dict.fromkeys(apart, (10, 100))
    assert {"without reclamation", "10 (+100.0%)"} <= set(ElementTree.parse(chart).getroot().itertext())


@pytest.mark.real
def test_an_experiment_names_the_column_that_it_lacks_or_cannot_read(tmp_path):
    machines, tasks = tmp_path / "m.csv", tmp_path / "t.csv"
    machines.write_text("name,cpu_milli,memory_mib\nm,4000,4096\n")
    for qos, experiment, words in (("LS", "tenants", "a column `namespace`"), ("gold", "split", "t.csv:2: qos: write")):
        tasks.write_text(f"name,cpu_milli,memory_mib,qos\nt,1,1,{qos}\n")
        refused = packhorse("sim", "compact", "--machines", machines, "--tasks", tasks, "--experiment", experiment)
        assert (refused.returncode, words in " ".join(refused.stderr.split())) == (2, True)
