import json

import pytest

from packhorse.formats.foreign.ecs.query import constraints_for


def task(*others, app=None, **fields):
    containers = [*others, {"name": "app", "image": "app:1"} | (app or {})]
    return json.dumps({"family": "web", "containerDefinitions": containers} | fields)


def service(**fields):
    return json.dumps({"serviceName": "front", "taskDefinition": "arn:aws:ecs:r:1:task-definition/web:3"} | fields)


@pytest.mark.parametrize(("cpu", "memory"), [("1024", "2048"), ("1 vCPU", "2 GB"), ("1vcpu", "2gb"), (1024, 2048)])
def test_the_tasks_size(bench, cpu, memory):
    job = bench.job(json.dumps({"taskDefinition": json.loads(task(cpu=cpu, memory=memory))}))
    assert (job["resources"], job["limits"]) == ({"cpu": 1, "memory": "2Gi"}, {"cpu": 1})


def test_a_reservation_is_the_request_and_memory_the_limit(bench):
    gpus = [{"type": "GPU", "value": "2"}]
    job = bench.job(task(app={"cpu": 256, "memory": 512, "memoryReservation": 128, "resourceRequirements": gpus}))
    assert (job["resources"], job["limits"]) == ({"cpu": 0.25, "memory": "128Mi", "gpu": 2}, {"memory": "512Mi"})


@pytest.mark.parametrize(
    ("mode", "port"), [("bridge", {"host": 80, "to": 80}), ("awsvpc", {"to": 80}), ("host", {"host": 80})]
)
def test_only_with_awsvpc_is_a_port_not_the_machines(bench, mode, port):
    job = bench.job(task(networkMode=mode, app={"portMappings": [{"containerPort": 80, "hostPort": 80}]}))
    assert job["ports"] == {"p80": port}


def test_containers_start_in_the_order_of_their_dependencies(bench):
    def waiting(**conditions):
        return {"dependsOn": [{"containerName": name, "condition": each} for name, each in conditions.items()]}

    mounts = {"mountPoints": [{"sourceVolume": "tmp", "containerPath": "/t"}]}
    secrets = {"secrets": [{"name": "WORD", "valueFrom": "arn:aws:ssm:r:1:parameter/db/word"}]}
    job = bench.job(
        task(
            {"name": "migrate", "image": "m", "essential": False} | waiting(proxy="HEALTHY"),
            {"name": "proxy", "image": "p", "healthCheck": {"command": ["CMD-SHELL", "up"]}},
            app=waiting(migrate="SUCCESS") | mounts | secrets,
            volumes=[{"name": "tmp"}],
        )
    )
    ready = {"command": "up", "interval": "30s", "timeout": "5s"}
    assert (job["image"], job["init"]) == ("app:1", [{"name": "migrate", "image": "m"}])
    assert job["sidecars"] == [{"name": "proxy", "image": "p", "ready": ready, "early": True}]
    assert (job["container"], job["secrets"]) == ({"shared": {"/t": "tmp"}}, {"db-word": {"env": "WORD"}})


def test_a_service_nests_its_strategies_in_order(bench):
    strategies = [
        {"type": "spread", "field": "attribute:ecs.availability-zone"},
        {"type": "binpack", "field": "MEMORY"},
    ]
    constraints = [
        {"type": "distinctInstance"},
        {"type": "memberOf", "expression": "attribute:ecs.instance-type =~ t2.*"},
    ]
    deployment = {"maximumPercent": 150, "minimumHealthyPercent": 50}
    job = bench.job(
        service(
            desiredCount=5,
            placementStrategy=strategies,
            placementConstraints=constraints,
            deploymentConfiguration=deployment,
        ),
        task(),
    )
    assert (job["name"], job["replicas"], job["policy"]) == ("front", 5, [{"spread": "zone"}, {"binpack": "memory"}])
    assert set(job["spread"].values()) == {"off"}
    assert (job["max_per_machine"], job["constraints"]) == (1, ["ecs.instance-type matches t2*"])
    assert job["update"] == {"max_surge": 2, "max_unavailable": 2}
    assert (
        bench.job(task(), json.dumps({"services": [json.loads(service(schedulingStrategy="DAEMON"))]}))["kind"]
        == "system"
    )


@pytest.mark.parametrize(
    ("expression", "constraints"),
    [
        ("attribute:ecs.availability-zone in [a, b]", ["zone in (a, b)"]),
        ("attribute:a == 1 and attribute:b exists or attribute:c != 2", ["a == 1 or c != 2", "b exists or c != 2"]),
        ("not(attribute:a equals 1 || attribute:b !in [x, y])", ["a != 1", "b in (x, y)"]),
    ],
)
def test_the_query_language(expression, constraints):
    assert constraints_for(expression) == constraints


def test_what_would_change_the_meaning_is_refused(bench):
    mounts = {"mountPoints": [{"sourceVolume": "v", "containerPath": "/v"}]}
    efs = [{"name": "v", "efsVolumeConfiguration": {"fileSystemId": "fs-1"}}]
    assert "no volumes of the type efsVolumeConfiguration" in bench.refusal(task(app=mounts, volumes=efs))
    assert "the task definition web:3 is not in these files" in bench.refusal(service())
    group = [{"type": "memberOf", "expression": "task:group == db"}]
    assert "machines have no task:group" in bench.refusal(task(placementConstraints=group))


def test_a_service_gets_the_revision_that_it_names(bench):
    revisions = [task(revision=each, app={"image": f"app:{each}"}) for each in (3, 4)]
    assert bench.job(service(), *revisions)["image"] == "app:3"
    assert bench.job(service(taskDefinition="web"), *revisions)["image"] == "app:4"
