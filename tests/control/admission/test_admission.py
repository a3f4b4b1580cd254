import pytest

from packhorse.control.admission import quota
from packhorse.control.controller import Controller
from packhorse.model import event as events
from packhorse.model.change import Counters, Snapshot
from packhorse.model.quantities import GIB
from packhorse.model.secret import Secret
from tests.rigs.harness import Harness, job_spec, key, machine


@pytest.fixture
def harness():
    return Harness(*(machine(name, cpu=8, memory_gib=32, gpus=1, gpu_memory_bytes=16 * GIB) for name in "ab"))


def used(harness, band="production"):
    return quota.used(harness.cell, harness.cell.tenants["default"], band)


def refused(words):
    return pytest.raises(events.RefusedError, match=words)


def test_the_refusal_gives_each_shortfall_and_a_resource_left_out_is_unlimited(harness):
    harness.namespace(quota={"production": {"cpu": 4, "tasks": 3}})
    harness.run("first", replicas=2, resources={"cpu": 1, "memory": "30Gi"})
    with refused(r"by 1 CPU \(it asks for 3 CPU; the limit is 4 CPU, of which others have 2 CPU\) and by 1 task"):
        harness.run(replicas=2, resources={"cpu": 1.5})
    harness.run(replicas=50, priority="batch")


def test_a_submission_is_refused_whole_and_scaling_is_held_to_quota_too(harness):
    harness.namespace(quota={"production": {"tasks": 3}})
    with refused("b is over"):
        harness.handle(events.Submit([job_spec("a", replicas=2), job_spec("b", replicas=2)]))
    assert harness.cell.jobs == {}
    harness.run("a", replicas=3)
    with refused("by 1 task"):
        harness.handle(events.Scale(key("a"), 4))
    harness.handle(events.Submit([job_spec("b", replicas=2), job_spec("a", replicas=1)]))
    assert used(harness).tasks == 3


def test_a_surge_is_not_counted_and_a_smaller_version_frees_nothing_until_it_runs(harness):
    harness.namespace(quota={"production": {"cpu": 4}})
    harness.run(replicas=2, resources={"cpu": 2})
    harness.obey()
    harness.run(replicas=2, resources={"cpu": 1})
    assert (len(harness.live()), used(harness).cpu_milli) == (3, 4000)
    harness.obey()
    assert used(harness).cpu_milli == 2000


def test_a_lowered_quota_stops_nothing_and_lets_a_job_change_or_shrink(harness):
    harness.run(replicas=4, resources={"cpu": 1})
    harness.namespace(quota={"production": {"cpu": 1}})
    harness.run(replicas=4, resources={"cpu": 1}, command="newer")
    harness.handle(events.Scale(key("web"), 3))
    with refused("over its namespace's production quota"):
        harness.handle(events.Scale(key("web"), 4))


def test_quota_comes_back_as_tasks_finish_and_when_a_job_stops_or_changes_band(harness):
    harness.run("work", kind="batch", replicas=3)
    harness.finish(harness.live("work")[0])
    harness.run(replicas=2)
    assert (used(harness, "batch").tasks, used(harness).tasks) == (2, 2)
    harness.run(replicas=2, priority="batch")
    harness.handle(events.Stop(key("work")))
    assert (used(harness, "batch").tasks, used(harness).tasks) == (2, 0)


def test_lowering_parallelism_frees_quota_only_as_tasks_end(harness):
    harness.run(kind="batch", replicas=9, parallelism=4)
    harness.run(kind="batch", replicas=9, parallelism=1)
    assert used(harness, "batch").tasks == 4
    harness.finish(harness.live()[0])
    assert used(harness, "batch").tasks == 3


def test_gpu_memory_and_system_jobs_count_against_quota(harness):
    harness.namespace(quota={"production": {"gpu": 0.5}, "monitoring": {"tasks": 1}})
    with refused("by 0.25 GPU"):
        harness.run(resources={"gpu": 0.001, "gpu_memory": "12Gi"})
    with refused("monitoring quota by 1 task"):
        harness.run(kind="system")


def test_production_quota_cannot_be_oversold_and_batch_quota_can(harness):
    harness.namespace("a", quota={"production": {"cpu": 10, "until": "2030-01-01"}, "batch": {"cpu": 1000}})
    with refused("would total 17 CPU, and the cell may promise 16 CPU"):
        harness.namespace("b", quota={"monitoring": {"cpu": 7}})
    harness.namespace("b", quota={"production": {"cpu": 16, "from": "2030-01-01"}})
    with refused("would total 26 CPU"):
        harness.namespace("a", quota={"production": {"cpu": 10}})
    Harness(machine("a"), production_factor=1.5).namespace(quota={"production": {"cpu": 6}})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"priority": 200, "image": "x"}, "priority is 200 and the namespace allows 199"),
        ({"priority": 0}, "namespace set default grants=container,process"),
        ({"priority": 0, "image": "x", "ports": {"http": {"host": 80}}}, "a fixed host port needs a grant"),
        ({"priority": 0, "image": "x", "preemption": {"notice": "6m"}}, "no preemption.notice over 5m"),
        ({"namespace": "nowhere"}, "there is no namespace nowhere"),
    ],
)
def test_a_job_asks_for_no_more_than_its_namespace_allows(harness, fields, words):
    harness.namespace(max_priority="batch", grants="container")
    with refused(words):
        harness.handle(events.Submit([job_spec(**fields)]))


def test_a_new_cells_default_namespace_gives_none_of_roots_powers(harness):
    harness.controller = Controller(
        Snapshot(counters=Counters(salt=1)), harness.settings, harness.policies, harness.now
    )
    harness.cell = harness.controller.cell
    assert harness.cell.tenants["default"].spec.grants == ("process", "container", "host-ports", "slots")
    everything = {"mounts": {"/host": "/"}, "privileged": True, "network": "host"}
    for fields, words in (
        ({"container": {"mounts": {"/host": "/"}}}, "host's files needs a grant, which amounts to root"),
        ({"container": everything}, "grants=process,container,host-ports,slots,host-network,host-mounts,privileged`"),
        ({"ports": {"ssh": {"host": 22}}}, "allows none under 1024; .* set default min_host_port=22`"),
        ({"ports": {"a": {"host": 8080}, "b": {"host": 1023}}}, "asks for host port 1023"),
    ):
        with refused(words):
            harness.run(image="x", **fields)
    harness.run("process")
    harness.run("container", image="x", ports={"http": {"host": 1024, "to": 80}})
    assert [key.name for key in harness.cell.jobs] == ["process", "container"]


def test_the_namespace_supplies_a_system_jobs_priority_and_a_memory_limit(harness):
    harness.namespace(max_priority=250, default_memory_limit="1Gi")
    harness.run(kind="system")
    harness.run(kind="system")
    assert (harness.job().spec.priority, harness.job().spec.limits.memory_bytes, harness.job().job.version) == (
        250,
        GIB,
        1,
    )


def test_only_an_empty_namespace_can_be_removed(harness):
    harness.run(namespace="team", replicas=0)
    with refused("still has jobs"):
        harness.handle(events.RemoveNamespace("team"))
    harness.handle(events.Stop(key("team/web")), events.Remove(key("team/web")), events.RemoveNamespace("team"))
    assert list(harness.cell.tenants) == ["default"]


def test_a_job_names_only_secrets_that_exist_and_suit_their_use(harness):
    harness.handle(events.PutSecret(Secret("default", "binary", b"sealed", is_text=False, set_at=0)))
    with refused("did you mean `binary`"):
        harness.run(secrets={"binry": {"file": "key"}})
    with refused("must be UTF-8 text"):
        harness.run(secrets={"binary": {"env": "KEY"}})
    with refused("there is none"):
        harness.run(namespace="other", secrets={"binary": {"file": "key"}})


def test_a_secret_can_go_once_no_version_that_may_run_uses_it(harness):
    harness.handle(events.PutSecret(Secret("default", "key", b"sealed", is_text=True, set_at=0)))
    for secrets in ({"key": {"env": "KEY"}}, None):
        harness.run(secrets=secrets)
        harness.obey()
    with refused("uses the secret"):  # it is still what a revert would go back to
        harness.handle(events.RemoveSecret("default", "key"))
    harness.wait(302)
    harness.handle(events.RemoveSecret("default", "key"))


@pytest.mark.parametrize(("replicas", "version", "surge"), [(19, 1, 1), (20, 2, None)])
def test_leaving_out_a_surge_of_one_makes_a_version_only_if_the_default_is_larger(harness, replicas, version, surge):
    harness.run(replicas=replicas, update={"max_surge": 1})
    harness.run(replicas=replicas)
    assert (harness.job().job.version, harness.job().spec.update.max_surge) == (version, surge)
