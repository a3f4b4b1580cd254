"""A Kubernetes cluster as a snapshot: what it is taken to mean, and how few machines are said to hold it."""

import gzip
import itertools
import json
from collections import Counter

import pytest

from benchmarks.made_up_cluster import write_cluster
from benchmarks.real_cluster import SAMPLE, requested
from packhorse.cell.cell import Cell
from packhorse.cli.cell.offline import answer
from packhorse.formats import snapshot
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.snapshot import load_snapshot, write_snapshot
from packhorse.model.job import Kind
from packhorse.model.quantities import GIB
from packhorse.model.settings import Settings
from packhorse.plugins import Policies
from packhorse.sim.experiments.consolidation.packing import consolidated, emptied, pack
from packhorse.sim.experiments.consolidation.packing_cell import PackingCell
from packhorse.sim.experiments.footprint import footprint
from packhorse.wire.api import JobName, WhatIf
from tests.rigs.real import packhorse

REAL = SAMPLE / "cluster.json.gz"
ZONE, HOSTNAME = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_numbers = itertools.count()


def node(name, labels=None, offers=None, ready="True", **spec):
    allocatable = {"cpu": "4", "memory": "16Gi", "pods": "110"} | (offers or {})
    status = {"allocatable": allocatable, "capacity": {"cpu": "64"}, "conditions": [{"type": "Ready", "status": ready}]}
    metadata = {"name": name, "labels": {HOSTNAME: name} | (labels or {})}
    return {"kind": "Node", "metadata": metadata, "spec": spec, "status": status}


def nodes(count, **facts):
    return [node(f"n{number}", {ZONE: "abc"[number % 3]}, **facts) for number in range(count)]


def pod(app, on=None, cpu="1", *, owner="StatefulSet", asks=None, ports=(), phase="Running", metadata=None, **spec):
    name = f"{app}-{next(_numbers)}"
    usual = {"name": name, "namespace": "default", "labels": {"app": app, "pod-name": name}}
    usual["ownerReferences"] = [{"kind": owner, "name": app, "controller": True}] if owner else []
    container = {"name": "c", "resources": {"requests": {"cpu": cpu, "memory": "1Gi"} | (asks or {})}, "ports": ports}
    spec = {"nodeName": on, "containers": [container]} | spec
    return {"kind": "Pod", "metadata": usual | (metadata or {}), "spec": spec, "status": {"phase": phase}}


def pods(count, app="web", *arguments, **facts):
    return [pod(app, *arguments, **facts) for _ in range(count)]


def near(kind, selector, within=HOSTNAME):
    selector = {"matchLabels": {"app": selector}} if isinstance(selector, str) else selector
    return {kind: {REQUIRED: [{"topologyKey": within, "labelSelector": selector}]}}


@pytest.fixture
def save(tmp_path):
    def save(*lists):
        (path := tmp_path / "cluster.json").write_text(
            json.dumps({"kind": "List", "items": [*itertools.chain(*lists)]})
        )
        return path

    return save


def cell_in(path):
    capture = load_snapshot(path).capture
    return Cell(capture.records, capture.settings, capture.wall_s)


def fewest(path):
    return consolidated(cell_in(path), Settings(), Policies(), 1, lambda done, total: None)


def told(path):
    return "\n".join(load_snapshot(path).notes)


def test_a_real_cluster_has_on_each_node_the_requests_that_kubectl_described():
    loaded = load_snapshot(REAL)
    assert requested(loaded.capture) == json.loads((SAMPLE / "described.json").read_text())
    jobs = {job.spec.name: job.spec for job in loaded.capture.records.jobs}
    assert {name: (each.kind, each.replicas) for name, each in jobs.items()} == {
        **dict.fromkeys(("exporter", "device-plugin", "etcd"), (Kind.SYSTEM, 1)),
        **{name: (Kind.SERVICE, size) for name, size in {"web": 6, "db": 3, "sandboxed": 2, "debug-1": 1}.items()},
        "train": (Kind.BATCH, 3),
    }
    assert jobs["exporter"].priority > jobs["web"].priority > jobs["db"].priority
    assert b"hunter2" in gzip.decompress(REAL.read_bytes())
    assert "hunter2" not in repr(loaded)


@pytest.mark.real
def test_compact_reads_standard_input_and_keeps_notes_and_progress_out_of_its_json():
    text = gzip.decompress(REAL.read_bytes()).decode()
    ran = packhorse("sim", "compact", "--snapshot", "-", "--seeds", "1", "--json", input=text)
    today, (needed,), notes = json.loads(ran.stdout).values()
    assert [today[each] for each in ("machines", "in_service", "tasks", "waiting")] == [8, 6, 15, 1]
    # Three for the database, and two with GPUs, of which the cluster has one.
    assert (needed["machines"], needed["packing"]["copies"], needed["packing"]["unplaced"]) == (5, 1, 0)
    assert "left out: 1 pod (default/done): Succeeded or Failed" in notes
    assert {*notes, "packing by hybrid"} <= set(ran.stderr.splitlines())


def test_with_no_question_it_is_shown_as_it_stands_and_afresh():
    stands, afresh = answer(REAL, WhatIf()).packings
    assert (stands.policy, stands.pending, afresh.policy, afresh.pending) == (None, 1, "hybrid", 1)


def test_machines_that_are_added_or_bought_take_its_pods():
    added = answer(REAL, WhatIf(add=[{"name": "new", "cpu": 8, "memory": "32Gi", "gpus": 2}]))
    assert {each.name for each in added.jobs if each.placed} == {"train", "exporter"}
    assert [(each.shape, each.count) for each in answer(REAL, WhatIf(buy=[])).buy.machines] == [("like-gpu", 1)]


def test_a_lost_node_s_pods_move_and_new_tasks_count_against_the_limit_on_pods(save):
    path = save(nodes(2, offers={"pods": "5"}), pods(3, "web", "n0", "100m"))
    question = WhatIf(lose=["n0"], fit=[{"name": "new", "image": "x"}], fit_jobs=[JobName("default", "web")])
    forecast = answer(path, question)
    assert [each.machine for each in forecast.jobs[0].placed] == ["n1"] * 3
    assert [each.tasks for each in forecast.fit] == [2, 2]


def rule(key, operator, *values):
    expression = {"key": key, "operator": operator, "values": values}
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": [expression]}]}}}


SKEW = [{"maxSkew": 1, "topologyKey": ZONE, "labelSelector": {"matchLabels": {"app": "web"}}}]
ANY_APP = {"matchExpressions": [{"key": "app", "operator": "In", "values": ["web", "other"]}]}


@pytest.mark.parametrize(
    ("offers", "facts", "needed"),
    [
        ({}, {}, 1),
        ({"pods": "3"}, {}, 2),
        ({"example.com/fpga": "1"}, {"asks": {"example.com/fpga": "1"}}, 4),
        ({"nvidia.com/gpu": "3"}, {"asks": {"nvidia.com/gpu": "2"}}, 4),
        ({"ephemeral-storage": "5G"}, {"asks": {"ephemeral-storage": "2G"}}, 2),
        ({}, {"ports": [{"hostPort": 80}]}, 4),
        ({}, {"affinity": near("podAntiAffinity", "web")}, 4),
        ({}, {"affinity": near("podAntiAffinity", ANY_APP)}, 4),
        ({}, {"topologySpreadConstraints": SKEW}, 3),
    ],
)
def test_what_keeps_four_pods_from_sharing_a_machine(offers, facts, needed, save):
    packed = fewest(save(nodes(9, offers=offers), pods(4, **facts)))
    assert (len(packed.kept), packed.copies, packed.unplaced) == (needed, 0, 0)


TAINT = {"key": "team", "value": "x", "effect": "NoSchedule"}


@pytest.mark.parametrize(
    ("odd", "facts", "is_used"),
    [
        ({"labels": {"disk": ""}}, {"nodeSelector": {"disk": ""}}, True),
        ({"labels": {"zone": "ours", ZONE: "a"}}, {"nodeSelector": {"zone": "ours"}}, True),
        ({"labels": {HOSTNAME: "short"}}, {"affinity": rule(HOSTNAME, "In", "short")}, True),
        ({"labels": {"age": "9"}}, {"affinity": rule("age", "Lt", "5")}, False),
        ({"taints": [TAINT]}, {}, False),
        ({"taints": [TAINT]}, {"tolerations": [TAINT]}, True),
        ({"taints": [TAINT]}, {"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}, False),
        ({"unschedulable": True}, {}, False),
        ({"ready": "Unknown"}, {}, False),
        ({"offers": {"amd.com/gpu": "1", "cpu": "9"}}, {"asks": {"nvidia.com/gpu": "1"}}, False),
    ],
)
def test_whether_the_only_node_that_is_large_enough_may_be_used(odd, facts, is_used, save):
    packed = fewest(save(nodes(1), [node("odd", **{"offers": {"cpu": "9"}} | odd)], [pod("web", "odd", "8", **facts)]))
    assert (packed.kept, packed.unplaced) == ((["odd"], 0) if is_used else ([], 1))
    assert [each.name for each in packed.misfits] == ([] if is_used else ["web"])


def test_daemons_and_static_pods_are_a_cost_on_each_machine_but_keep_none(save):
    daemons = [pod("logs", f"n{number}", owner="DaemonSet") for number in range(4)]
    static = [pod("", f"n{number}", owner="Node", metadata={"name": f"proxy-n{number}"}) for number in range(4)]
    assert len(fewest(save(nodes(4), daemons, static, pods(6))).kept) == 3
    packed = fewest(save(nodes(4), daemons, static, pods(12)))
    assert (len(packed.kept), packed.copies) == (6, 2)


def test_a_daemon_stays_off_the_nodes_that_it_is_not_on(save):
    path = save(nodes(3), [pod("logs", "n0", "3", owner="DaemonSet")], pods(4))
    assert fewest(path).kept in (["n1"], ["n2"])
    assert answer(path, WhatIf(drain=["n0"])).pending_after == 0


def test_pods_with_no_choice_get_their_nodes_before_others_fill_them(save):
    picky = pods(4, "picky", nodeSelector={"disk": "ssd"})
    packed = fewest(save([node("ssd", {"disk": "ssd"}, {"cpu": "4500m"})], nodes(3), pods(8), picky))
    assert (len(packed.kept), packed.copies) == (3, 0)


def test_pods_that_must_be_together_are_and_are_still_counted_if_they_cannot_be(save):
    def packed(cpu):
        return fewest(save(nodes(4), pods(7), [pod("db"), pod("app", cpu=cpu, affinity=near("podAffinity", "db"))]))

    assert [(len(each.kept), each.apart, each.unplaced) for each in map(packed, "34")] == [(3, 0, 0), (3, 1, 0)]


def test_more_pods_than_there_are_zones_to_keep_them_apart_are_reported(save):
    packed = fewest(save(nodes(6), pods(5, affinity=near("podAntiAffinity", "web", ZONE))))
    assert (len(packed.kept), packed.copies, packed.unplaced) == (3, 0, 2)


def test_each_state_of_a_pod_is_counted_or_told(save):
    leaving = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
    path = save(
        nodes(1),
        pods(2, "done", "n0", phase="Succeeded") + pods(1, "done", "n0", phase="Failed"),
        [pod("old", "n0", owner="ReplicaSet", metadata=leaving), pod("db", "n0", "5", metadata=leaving)],
        [pod("new", phase="Pending"), pod("orphan", "gone"), pod("logs", "gone", owner="DaemonSet")],
        [pod("bare", "n0", containers=[{"name": "c"}]), pod("slip", "n0", "0", asks={"memory": "100m"})],
        [{"kind": "Service", "spec": {"priority": "odd"}}],
    )
    today = footprint(cell_in(path))
    assert (today.tasks, today.waiting, today.requested.cpu_milli, today.requested.memory_bytes) == (5, 2, 5000, GIB)
    lines = [line.partition(" (")[0] + line.rpartition(")")[2] for line in told(path).splitlines()[1:]]
    assert sorted(lines) == [
        "assumed: 1 node: pods request more than is allocatable, and stay until they are moved",
        "assumed: 1 pod: Pending on no node, so waiting for room",
        "assumed: 1 pod: bound to a node that is not listed, so waiting for room",
        "assumed: 1 pod: terminating, but counted, since a like pod will follow",
        "assumed: 2 pods: no request for CPU or memory, so none is counted, whatever is used",
        "left out: 1 object: neither node nor pod",
        "left out: 1 pod: DaemonSet or static, for a node that is not listed",
        "left out: 1 pod: terminating",
        "left out: 3 pods: Succeeded or Failed",
    ]


def test_names_and_rules_that_packhorse_would_refuse_are_told_and_the_rest_is_kept(save):
    odd = {"namespace": "Team.A", "labels": {"_": "", "ü": "x" * 300}}
    tolerations = [{"key": f"k{number}", "operator": "Exists"} for number in range(40)]
    rules = {"tolerations": tolerations, "affinity": rule("x", "Near"), "nodeSelector": {ZONE: "b"}}
    path = save(nodes(3), pods(2, "W" * 200, metadata=odd, **rules), [pod("web", metadata={"namespace": "team-a"})])
    assert (fewest(path).kept, answer(path, WhatIf()).pending_after) == (["n1"], 0)
    assert len({job.key.namespace for job in load_snapshot(path).capture.records.jobs}) == 2
    assert (told(path).count("not carried over: 2 pods"), "renamed" in told(path)) == (2, True)


def test_no_machine_is_overfull_and_no_hard_rule_is_broken_in_a_made_up_cluster(tmp_path):
    write_cluster(path := tmp_path / "cluster.json", nodes=40, pods=700, seed=3)
    container_cell = PackingCell(emptied(source := cell_in(path), seed=1), Settings(), Policies())
    cell, packed = container_cell.cell, pack(container_cell, lambda done, total: None)
    work = [job for job in cell.jobs.values() if job.spec.kind is not Kind.SYSTEM]
    assert (sum(job.live_count for job in work), packed.unplaced) == (footprint(source).tasks, 0)
    assert {each.machine for job in work for each in job.live()} == set(packed.kept)
    for name in packed.kept:
        there = [cell.jobs[each.job].spec for each in cell.residents[name].values()]
        assert sum(each.resources.cpu_milli for each in there) <= cell.machines[name].spec.cpu_milli
        assert sum(each.resources.memory_bytes for each in there) <= cell.machines[name].spec.memory_bytes
        assert sum(each.kind is Kind.SYSTEM for each in there) >= 4
    for job in (each for each in work if each.spec.spread.max_skew):
        zones = Counter({each.spec.zone: 0 for each in source.machines.values()})
        zones.update(cell.machines[each.machine].spec.zone for each in job.live())
        assert max(zones.values()) - min(zones.values()) <= 1


def test_our_own_snapshot_is_compacted_too(tmp_path):
    (path := tmp_path / "cell.snapshot").write_bytes(write_snapshot(load_snapshot(REAL).capture))
    assert fewest(path) == fewest(REAL)
    assert fewest(SAMPLE.parents[1] / "frozen" / "snapshots" / "1.snapshot").kept


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_it_may_be_saved_by_powershell(encoding, tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_CHUNK_BYTES", 4099)
    text = gzip.decompress(REAL.read_bytes()).decode().replace("\n", "\r\n")
    (path := tmp_path / "cluster.json").write_bytes(text.encode(encoding))
    assert load_snapshot(path) == load_snapshot(REAL)


def test_nodes_alone_are_an_empty_cell(save):
    assert (fewest(path := save(nodes(2))).kept, answer(path, WhatIf()).packings[0].machines_used) == ([], 0)
    assert "0 pods" in told(path)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"items": nodes(2)})[:-40], "cut short"),
        (json.dumps({"items": nodes(2)}) * 2, "two outputs"),
        (json.dumps({"items": pods(2)}), "2 pods and no nodes"),
        (json.dumps({"items": nodes(1), "metadata": {"continue": "x"}}), "one page"),
        (json.dumps({"items": [node("n", unschedulable="yes")]}), "no valid Node"),
        (json.dumps(node("n")), "no `items`"),
        ("apiVersion: v1\nitems:\n- kind: Node\n", "YAML"),
        ("NAME STATUS\nnode/n Ready\n", "not a snapshot"),
    ],
    ids=lambda each: each[:12],
)
def test_another_file_is_refused_with_the_command_that_makes_the_right_one(text, words, tmp_path):
    (path := tmp_path / "cluster.json").write_text(text)
    with pytest.raises(InvalidInputError, match=f"cluster.json: .*{words}.*kubectl get nodes,pods -A -o json"):
        load_snapshot(path)


def test_its_size_is_limited_after_it_is_unpacked(monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_JSON_BYTES", 2 * REAL.stat().st_size)
    with pytest.raises(InvalidInputError, match="over the limit"):
        load_snapshot(REAL)
