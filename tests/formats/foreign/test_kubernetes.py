import json

import pytest


def manifest(kind, name="web", **fields):
    return json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}} | fields, indent=1)


def container(name="app", **fields):
    return {"name": name, "image": f"{name}:1"} | fields


def asking(name, cpu, memory="10Mi", **fields):
    return container(name, resources={"requests": {"cpu": cpu, "memory": memory}}, **fields)


def template(app=None, **pod):
    return {"metadata": {"labels": {"app": "web"}}, "spec": {"containers": [container(**app or {})]} | pod}


def workload(kind="Deployment", spec=None, name="web", **pod):
    return manifest(kind, name, spec={"template": template(**pod)} | (spec or {}))


@pytest.mark.parametrize(
    ("cpu", "memory", "expected"),
    [
        ("100m", "100M", {"cpu": 0.1, "memory": "100M"}),
        (2, 134217728, {"cpu": 2, "memory": "128Mi"}),
        ("0.0001", "129e6", {"cpu": 0.001, "memory": "129M"}),
        ("1500m", "1288490188800m", {"cpu": 1.5, "memory": "1288490189B"}),
    ],
)
def test_quantities(bench, cpu, memory, expected):
    job = bench.job(workload(containers=[asking("app", cpu, memory)]))
    assert (job["resources"], job["limits"]) == (expected, {"memory": "unlimited"})


def test_a_tenth_of_a_byte_is_refused(bench):
    assert "requests.memory: 100m is 0.1 bytes, too little to run in; did you mean 100Mi?" in bench.refusal(
        workload(containers=[asking("app", 1, "100m")])
    )


def test_a_missing_request_takes_the_limit(bench):
    limits = {"cpu": 2, "memory": "1Gi", "nvidia.com/gpu": 2, "ephemeral-storage": "5Gi", "example.com/dongle": 1}
    job = bench.job(workload(app={"resources": {"limits": limits}}))
    assert job["resources"] == {"cpu": 2, "memory": "1Gi", "disk": "5Gi", "gpu": 2, "custom": {"example.com/dongle": 1}}
    assert job["limits"] == {"cpu": 2}


@pytest.mark.parametrize(("step_cpu", "cpu"), [(1, 7.25), (8, 9.25)])
def test_an_init_step_counts_with_only_the_sidecars_before_it(bench, step_cpu, cpu):
    stays = {"restartPolicy": "Always"}
    ready = {"startupProbe": {"tcpSocket": {"port": 90}}}
    first = [asking("early", 1, **stays | ready), asking("step", step_cpu), asking("late", 2, **stays)]
    lasting = [asking("app", 3), asking("beside", 1)]
    job = bench.job(workload(initContainers=first, containers=lasting, overhead={"cpu": "250m"}))
    assert (job["image"], job["resources"]["cpu"], job["init"]) == ("app:1", cpu, [{"name": "step", "image": "step:1"}])
    assert [(each["name"], each.get("early")) for each in job["sidecars"]] == [
        ("early", True),
        ("late", None),
        ("beside", None),
    ]
    assert job["sidecars"][0]["ready"]["port"] == "p90"


def test_node_terms_are_alternatives_and_their_expressions_must_all_hold(bench):
    def term(**wanted):
        return {"matchExpressions": [{"key": key, "operator": "In", "values": each} for key, each in wanted.items()]}

    required = {"nodeSelectorTerms": [term(pool=["x"], a=["1"], b=["2", "3"]), term(pool=["x"], c=["4"])]}
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": required,
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 30, "preference": term(disk=["ssd"])}],
    }
    job = bench.job(workload(affinity={"nodeAffinity": affinity}, nodeSelector={"topology.kubernetes.io/zone": "z"}))
    assert job["constraints"] == ["zone == z", "pool == x", "a == 1 or c == 4", "b in (2, 3) or c == 4"]
    assert job["preferences"] == [{"rule": "disk == ssd", "weight": 30}]


def test_neighbours_tolerations_and_spread(bench):
    def near(app, key):
        return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}

    job = bench.job(
        workload(
            affinity={
                "podAntiAffinity": {
                    "requiredDuringSchedulingIgnoredDuringExecution": [near("web", "kubernetes.io/hostname")]
                },
                "podAffinity": {
                    "preferredDuringSchedulingIgnoredDuringExecution": [
                        {"weight": 9, "podAffinityTerm": near("db", "rack")}
                    ]
                },
            },
            tolerations=[{"key": "gpu", "operator": "Exists"}, {"key": "team", "value": "a"}, {"operator": "Exists"}],
            topologySpreadConstraints=[
                near("web", "topology.kubernetes.io/zone") | {"maxSkew": 2, "whenUnsatisfiable": "DoNotSchedule"},
                near("web", "rack") | {"maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway"},
            ],
        )
    )
    assert job["anti_affinity"] == [{"labels": {"app": "web"}, "within": "machine"}]
    assert job["affinity"] == [{"labels": {"app": "db"}, "within": "rack", "weight": 9}]
    assert (job["tolerations"], job["spread"]) == (["gpu", "team=a", "*"], {"max_skew": {"zone": 2}, "rack": "prefer"})


@pytest.mark.parametrize(
    ("strategy", "surge", "unavailable"),
    [({}, 3, 2), ({"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "5%"}}, 0, 1), ({"type": "Recreate"}, 0, 10)],
)
def test_surge_rounds_up_and_unavailability_down(bench, strategy, surge, unavailable):
    job = bench.job(workload(spec={"replicas": 10, "strategy": strategy}))
    assert job["update"] == {"max_surge": surge, "max_unavailable": unavailable}


def test_a_disruption_budget_tightens_the_allowance(bench):
    budget = manifest("PodDisruptionBudget", spec={"selector": {"matchLabels": {"app": "web"}}, "minAvailable": "85%"})
    assert bench.job(workload(spec={"replicas": 10}), budget)["update"] == {"max_surge": 3, "max_unavailable": 1}


def test_no_replica_waits_for_a_spread_that_its_file_did_not_ask_for(bench):
    gpu = {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    assert bench.job(workload(spec={"replicas": 3}, app=gpu))["spread"] == {"host": "prefer"}


def test_kinds(bench):
    job = {"completions": 6, "parallelism": 2, "backoffLimit": 1, "completionMode": "Indexed", "template": template()}
    cron = {"schedule": "0 2 * * *", "timeZone": "Europe/Berlin", "concurrencyPolicy": "Forbid"}
    claims = {"replicas": 2, "volumeClaimTemplates": [{"metadata": {"name": "data"}}]}
    items = [
        manifest("CronJob", "nightly", spec=cron | {"jobTemplate": {"spec": job}}),
        manifest("Pod", "once", spec=template(restartPolicy="Never")["spec"]),
        workload("DaemonSet", name="everywhere"),
        workload("ReplicationController", {"replicas": 0}, "old"),
        workload("StatefulSet", claims, "db", app={"volumeMounts": [{"name": "data", "mountPath": "/data"}]}),
    ]
    jobs = bench.jobs(manifest("List", items=[json.loads(each) for each in items]))
    assert {name: (each.get("kind"), each.get("replicas")) for name, each in jobs.items()} == {
        "nightly": ("batch", 6),
        "once": ("batch", None),
        "everywhere": ("system", None),
        "old": (None, 0),
        "db": (None, 2),
    }
    nightly = jobs["nightly"]
    assert nightly["schedule"] == {"cron": "0 2 * * *", "time_zone": "Europe/Berlin", "overlap": "skip"}
    assert (nightly["parallelism"], nightly["retries"]) == (2, 1)
    assert nightly["env"] == {"JOB_COMPLETION_INDEX": "${PACKHORSE_TASK}"}
    assert (jobs["db"]["volumes"], jobs["db"]["at_most_once"]) == ({"data": "/data"}, True)


def test_a_deployment_that_is_listed_with_its_pods_is_one_job(bench):
    def owned(text, kind):
        found = json.loads(text)
        found["metadata"]["ownerReferences"] = [{"kind": kind, "name": "web"}]
        return json.dumps(found)

    pod = manifest("Pod", "web-x", spec=template()["spec"])
    assert list(bench.jobs(workload(), owned(workload("ReplicaSet"), "Deployment"), owned(pod, "ReplicaSet"))) == [
        "web"
    ]


def test_priorities_keep_their_order(bench):
    values = {"low": -10, "plain": 0, "high": 1000, "top": 10**9}
    classes = [manifest("PriorityClass", name, value=value, preemptionPolicy="Never") for name, value in values.items()]
    jobs = bench.jobs(*classes, *(workload(name=name, priorityClassName=name) for name in values))
    assert [each.get("priority", 200) for each in jobs.values()] == [88, 200, 233, 299]
    assert jobs["top"]["preemption"] == {"evict_others": False}


def test_a_service_gives_its_name_and_port_and_probes_become_checks(bench):
    app = {
        "ports": [{"name": "http", "containerPort": 8080}],
        "env": [{"name": "DB", "value": "db.shop.svc.cluster.local:5432"}, {"name": "PORT_HTTP", "value": "mine"}],
        "readinessProbe": {"httpGet": {"path": "ready", "port": "http"}, "periodSeconds": 5},
        "livenessProbe": {"exec": {"command": ["ok"]}, "initialDelaySeconds": 5, "failureThreshold": 2},
        "startupProbe": {"tcpSocket": {"port": 8080}, "failureThreshold": 30},
    }
    ports = [{"port": 80, "targetPort": "http"}]
    services = [
        manifest("Service", name, spec={"selector": {"app": name}, "ports": ports}) for name in ("web", "other")
    ]
    job = bench.job(workload(name="web-v2", app=app), *services)
    assert (job["aliases"], job["ports"]) == (["web"], {"http-2": {"to": 8080, "service": 80}})
    assert job["env"] == {"DB": "db.shop.packhorse:5432", "PORT_HTTP": "mine"}
    assert job["health"] == {"http": "/ready", "port": "http-2", "interval": "5s", "timeout": "1s", "startup": "5m"}
    assert job["liveness"] == {"command": ["ok"], "interval": "10s", "timeout": "1s", "failures": 2, "startup": "5m5s"}
    assert bench.noted("file2:3", "no job here uses the Service other")


def test_config_is_carried_and_secrets_are_kept_out_of_the_job(bench):
    app = {
        "command": ["run", "$(MODE)", "$$(MODE)", "$(date)", "${MODE}"],
        "envFrom": [{"configMapRef": {"name": "settings"}}],
        "env": [
            {"name": "PASSWORD", "valueFrom": {"secretKeyRef": {"name": "db", "key": "password"}}},
            {"name": "URL", "value": "pg://app:$(PASSWORD)@db"},
            {"name": "TOKEN", "valueFrom": {"secretKeyRef": {"name": "elsewhere", "key": "token"}}},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
        "volumeMounts": [
            {"name": "conf", "mountPath": "/etc/mode", "subPath": "MODE"},
            {"name": "keys", "mountPath": "/keys"},
            {"name": "work", "mountPath": "/work"},
        ],
    }
    volumes = [
        {"name": "conf", "configMap": {"name": "settings"}},
        {"name": "keys", "secret": {"secretName": "db"}},
        {"name": "work", "emptyDir": {}},
    ]
    job = bench.job(
        workload(app=app, volumes=volumes),
        manifest("ConfigMap", "settings", data={"MODE": "live"}),
        manifest("Secret", "db", data={"password": "aHVudGVyMg=="}),
    )
    assert job["command"] == ["run", "live", "$(MODE)", "$(date)", "$${MODE}"]
    assert (job["env"], job["files"]) == ({"MODE": "live", "NODE": "${PACKHORSE_MACHINE}"}, {"/etc/mode": "live"})
    assert job["secrets"] == {
        "db-password": {"env": "PASSWORD", "file": "/keys/password"},
        "web-url": {"env": "URL"},
        "elsewhere-token": {"env": "TOKEN"},
    }
    assert job["container"] == {"image_defaults": True, "shared": {"/work": "work"}}
    assert bench.secrets == {"db-password": b"hunter2", "web-url": b"pg://app:hunter2@db"}
    assert not any(each in bench.printed + "".join(bench.notes) for each in ("hunter2", "aHVudGVyMg"))
    assert bench.noted("needs: the secret elsewhere-token")


MOUNTED = {"volumeMounts": [{"name": "v", "mountPath": "/v"}]}
SECRET = {"name": "S", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (manifest("Rollout"), "file:3: kind: the kind Rollout is unknown"),
        (workload(app=MOUNTED, volumes=[{"name": "v", "nfs": {"path": "/"}}]), "no volumes of the type nfs"),
        (
            workload(app=MOUNTED, volumes=[{"name": "v", "configMap": {"name": "c"}}]),
            "ConfigMap c is not in these files",
        ),
        (
            workload(
                spec={"replicas": 2}, app=MOUNTED, volumes=[{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]
            ),
            "several tasks share the claim c",
        ),
        (workload(app={"env": [SECRET], "args": ["--key=$(S)"]}), "S is a secret, and arguments are public"),
        (manifest("Service", apiVersion="serving.knative.dev/v1"), "the kind Service.serving.knative.dev is unknown"),
        (workload(app={"resources": {"requests": {"memroy": "1Gi"}}}), "did you mean `memory`?"),
        (
            workload(
                initContainers=[container("first", **MOUNTED)],
                app={"volumeMounts": [{"name": "v", "mountPath": "/etc/a", "subPath": "a"}]},
                volumes=[{"name": "v", "emptyDir": {}}],
            ),
            "both whole and by a subPath",
        ),
        (workload("Job", {"suspend": True}), "spec.suspend: this job is held back"),
        (workload(containers={"name": "app"}), "containers: expected a list, but found a mapping"),
        (workload(app={"image": "No Such"}), "containers[0]: as web's `image`: 'No Such' is not an image"),
    ],
    ids=lambda each: each[:30] if "\n" not in each else "",
)
def test_what_would_change_the_meaning_is_refused(bench, text, words):
    assert words in bench.refusal(text)


def test_a_budget_never_lets_a_job_that_stops_first_run_twice(bench):
    budget = manifest("PodDisruptionBudget", spec={"selector": {}, "maxUnavailable": 0})
    job = bench.job(workload(spec={"strategy": {"type": "Recreate"}}), budget)
    assert job["update"] == {"max_surge": 0, "max_unavailable": 1}


def test_a_service_leads_to_what_serves_and_hooks_and_finished_jobs_do_not_run(bench):
    hook = {"metadata": {"name": "bye", "annotations": {"helm.sh/hook": "pre-delete"}}}
    jobs = bench.jobs(
        workload("Job", name="migrate"),
        workload(),
        manifest("Service", "front", spec={"selector": {"app": "web"}, "ports": [{"port": 80}]}),
        manifest("Job", spec={"template": template()}, **hook),
        manifest("Job", "done", spec={"template": template()}, status={"completionTime": "2026-01-01T00:00:00Z"}),
    )
    assert {name: each.get("aliases") for name, each in jobs.items()} == {"web": ["front"], "migrate": None}


@pytest.mark.parametrize("word", ["!hunter2", "*hunter2", "!hunter2!x"])
def test_a_password_that_yaml_misreads_is_not_repeated(bench, word):
    assert "hunter2" not in bench.refusal(f"apiVersion: v1\nkind: Secret\nstringData:\n  word: {word}\n")
