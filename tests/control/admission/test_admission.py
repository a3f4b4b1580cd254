import pytest

from packhorse.control.admission import quota
from packhorse.model import event as events
from packhorse.model.quantities import GIB
from packhorse.model.secret import Secret
from tests.rigs.desk import Desk, job_spec, key, machine


@pytest.fixture
def desk():
    return Desk(*(machine(name, cpu=8, memory_gib=32, gpus=1, gpu_memory_bytes=16 * GIB) for name in "ab"))


def used(desk, band="production"):
    return quota.used(desk.cell, desk.cell.tenants["default"], band)


def refused(words):
    return pytest.raises(events.RefusedError, match=words)


def test_the_refusal_gives_each_shortfall_and_a_resource_left_out_is_unlimited(desk):
    desk.namespace(quota={"production": {"cpu": 4, "tasks": 3}})
    desk.run("first", replicas=2, resources={"cpu": 1, "memory": "30Gi"})
    with refused(r"by 1 CPU \(it asks for 3 CPU; the limit is 4 CPU, of which others have 2 CPU\) and by 1 task"):
        desk.run(replicas=2, resources={"cpu": 1.5})
    desk.run(replicas=50, priority="batch")


def test_a_submission_is_refused_whole_and_scaling_is_held_to_quota_too(desk):
    desk.namespace(quota={"production": {"tasks": 3}})
    with refused("b is over"):
        desk.handle(events.Submit([job_spec("a", replicas=2), job_spec("b", replicas=2)]))
    assert desk.cell.jobs == {}
    desk.run("a", replicas=3)
    with refused("by 1 task"):
        desk.handle(events.Scale(key("a"), 4))
    desk.handle(events.Submit([job_spec("b", replicas=2), job_spec("a", replicas=1)]))
    assert used(desk).tasks == 3


def test_a_surge_is_not_counted_and_a_smaller_version_frees_nothing_until_it_runs(desk):
    desk.namespace(quota={"production": {"cpu": 4}})
    desk.run(replicas=2, resources={"cpu": 2})
    desk.obey()
    desk.run(replicas=2, resources={"cpu": 1})
    assert (len(desk.live()), used(desk).cpu_milli) == (3, 4000)
    desk.obey()
    assert used(desk).cpu_milli == 2000


def test_a_lowered_quota_stops_nothing_and_lets_a_job_change_or_shrink(desk):
    desk.run(replicas=4, resources={"cpu": 1})
    desk.namespace(quota={"production": {"cpu": 1}})
    desk.run(replicas=4, resources={"cpu": 1}, command="newer")
    desk.handle(events.Scale(key("web"), 3))
    with refused("over its namespace's production quota"):
        desk.handle(events.Scale(key("web"), 4))


def test_quota_comes_back_as_tasks_finish_and_when_a_job_stops_or_changes_band(desk):
    desk.run("work", kind="batch", replicas=3)
    desk.finish(desk.live("work")[0])
    desk.run(replicas=2)
    assert (used(desk, "batch").tasks, used(desk).tasks) == (2, 2)
    desk.run(replicas=2, priority="batch")
    desk.handle(events.Stop(key("work")))
    assert (used(desk, "batch").tasks, used(desk).tasks) == (2, 0)


def test_lowering_parallelism_frees_quota_only_as_tasks_end(desk):
    desk.run(kind="batch", replicas=9, parallelism=4)
    desk.run(kind="batch", replicas=9, parallelism=1)
    assert used(desk, "batch").tasks == 4
    desk.finish(desk.live()[0])
    assert used(desk, "batch").tasks == 3


def test_gpu_memory_and_system_jobs_are_no_way_round(desk):
    desk.namespace(quota={"production": {"gpu": 0.5}, "monitoring": {"tasks": 1}})
    with refused("by 0.25 GPU"):
        desk.run(resources={"gpu": 0.001, "gpu_memory": "12Gi"})
    with refused("monitoring quota by 1 task"):
        desk.run(kind="system")


def test_production_quota_cannot_be_oversold_and_batch_quota_can(desk):
    desk.namespace("a", quota={"production": {"cpu": 10, "until": "2030-01-01"}, "batch": {"cpu": 1000}})
    with refused("would total 17 CPU, and the cell may promise 16 CPU"):
        desk.namespace("b", quota={"monitoring": {"cpu": 7}})
    desk.namespace("b", quota={"production": {"cpu": 16, "from": "2030-01-01"}})
    with refused("would total 26 CPU"):
        desk.namespace("a", quota={"production": {"cpu": 10}})
    Desk(machine("a"), production_factor=1.5).namespace(quota={"production": {"cpu": 6}})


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
def test_a_job_asks_for_no_more_than_its_namespace_allows(desk, fields, words):
    desk.namespace(max_priority="batch", grants="container")
    with refused(words):
        desk.handle(events.Submit([job_spec(**fields)]))


def test_the_namespace_supplies_a_system_jobs_priority_and_a_memory_limit(desk):
    desk.namespace(max_priority=250, default_memory_limit="1Gi")
    desk.run(kind="system")
    desk.run(kind="system")
    assert (desk.job().spec.priority, desk.job().spec.limits.memory_bytes, desk.job().job.version) == (250, GIB, 1)


def test_only_an_empty_namespace_can_be_removed(desk):
    desk.run(namespace="team", replicas=0)
    with refused("still has jobs"):
        desk.handle(events.RemoveNamespace("team"))
    desk.handle(events.Stop(key("team/web")), events.Remove(key("team/web")), events.RemoveNamespace("team"))
    assert list(desk.cell.tenants) == ["default"]


def test_a_job_names_only_secrets_that_exist_and_that_can_serve(desk):
    desk.handle(events.PutSecret(Secret("default", "binary", b"sealed", is_text=False, set_at=0)))
    with refused("did you mean `binary`"):
        desk.run(secrets={"binry": {"file": "key"}})
    with refused("must be UTF-8 text"):
        desk.run(secrets={"binary": {"env": "KEY"}})
    with refused("there is none"):
        desk.run(namespace="other", secrets={"binary": {"file": "key"}})


def test_a_secret_can_go_once_no_version_that_may_run_uses_it(desk):
    desk.handle(events.PutSecret(Secret("default", "key", b"sealed", is_text=True, set_at=0)))
    for secrets in ({"key": {"env": "KEY"}}, None):
        desk.run(secrets=secrets)
        desk.obey()
    with refused("uses the secret"):  # it is still what a revert would go back to
        desk.handle(events.RemoveSecret("default", "key"))
    desk.wait(302)
    desk.handle(events.RemoveSecret("default", "key"))
