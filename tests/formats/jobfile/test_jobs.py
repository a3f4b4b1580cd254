import json

import pytest

from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.formats.jobfile.reading import read_job_documents, write_job
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.sources import read_sources
from packhorse.model.quantities import MIB
from packhorse.plugins import Policies
from tests.rigs.harness import job_spec

CLEAN = """\
name: web
replicas: 2
command: [serve, "${PORT_HTTP}"]
env: {GREETING: "grüß 🐴", DEBUG: "true", VERSION: "1.10", ZIP: "007"}
resources: {cpu: 0.5, memory: 512Mi}
ports: {http: {}}
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "job.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [job.spec for job in read_sources([path], Policies(), ImportOptions()).jobs]

    return read


@pytest.fixture
def problems(read):
    def problems(content):
        with pytest.raises(InvalidInputError) as caught:
            read(content)
        return [(each.line, each.field, each.message) for each in caught.value.problems]

    return problems


def test_defaults(read):
    [spec] = read("name: web\ncommand: serve")
    assert (spec.kind, spec.replicas, spec.retries) == ("service", 1, None)
    assert (spec.resources.cpu_milli, spec.resources.memory_bytes) == (100, 128 * MIB)
    assert (spec.limits.cpu_milli, spec.limits.memory_bytes) == (None, None)


@pytest.mark.parametrize(
    ("fields", "asked", "limit"),
    [
        ("resources: {memory: 64Mi}", 64, 64),
        ("resources: {memory: 64Mi}\nlimits: {memory: 1Gi}", 64, 1024),
        ("resources: {memory: 64Mi}\nlimits: {memory: unlimited}", 64, None),
        ("limits: {memory: 32Mi}", 32, 32),
    ],
)
def test_a_stated_memory_request_is_also_the_limit(read, fields, asked, limit):
    [spec] = read(f"name: web\ncommand: serve\n{fields}")
    assert (spec.resources.memory_bytes, spec.limits.memory_bytes) == (asked * MIB, limit and limit * MIB)
    assert read_job_documents([write_job(spec)], Policies()) == [spec]


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("512Mi", "512 MiB").replace("0.5", "500m"),
        CLEAN.replace('"true"', "true").replace('"1.10"', "1.10").replace('"007"', "007"),
        CLEAN.replace("ports: {http: {}}", "ports:\n  http:"),
        f"---\n{CLEAN}---\n# nothing here\n",
        CLEAN.replace("replicas: 2", "x-common: &common {replicas: 2, name: other}\n<<: *common"),
    ],
)
def test_however_it_is_saved_it_is_the_same_job(read, saved):
    assert read(saved) == read(CLEAN)


def test_json_with_tabs_and_escapes_is_the_same_job(read):
    [spec] = read(CLEAN)
    assert spec.env["GREETING"] == "grüß 🐴"
    assert read(json.dumps([write_job(spec)], indent="\t")) == [spec]


def test_placement_rules_are_written_back_as_they_read(read):
    [spec] = read(
        "name: a\ncommand: x\npriority: monitoring\nlabels: {app: a}\ntolerations: gpu=yes\nmax_per_machine: 2\n"
        "constraints: [{any: [zone == a, 'kernel >= 5.10.1']}]\npreferences: [disk == ssd]\ntogether: zone\n"
        "affinity: {labels: {app: b}, weight: 3}\nanti_affinity: {labels: {app: c}, within: host}\n"
        "spread: {host: off, max_skew: {row: 2}}\npolicy: [{spread: zone}, {random: true}]\n"
        "resources: {custom: {licence: 2}, gpu: 1, gpu_model: [A100, H100]}"
    )
    assert (spec.priority, spec.spread.host, spec.anti_affinity[0].within) == (300, "off", "machine")
    assert read(json.dumps(write_job(spec))) == [spec]


def test_every_problem_is_told_at_once_with_its_place_and_fix(problems):
    found = problems(
        "name: My App\nreplcas: 3\ncommand: serve\nresources:\n  memory: 100m\n  cpu: lots\n"
        "cpu: 1\nretries: 2\n---\nname: b\nkind: batsh\n"
    )
    assert [(line, field) for line, field, _ in found] == [
        (1, "name"),
        (2, "replcas"),
        (5, "resources.memory"),
        (6, "resources.cpu"),
        (7, "cpu"),
        (8, "retries"),
        (10, "command"),
        (11, "kind"),
    ]
    fixes = ["`my-app`", "`replicas`", "100Mi", "500m", "under `resources`", "kind: batch", "an image", "`batch`"]
    assert all(fix in message for fix, (_, _, message) in zip(fixes, found, strict=True))


@pytest.mark.parametrize(
    ("content", "line", "advice"),
    [
        ("", None, "no job here"),
        ("just words", 1, "expected a mapping"),
        ("name: a\ncommand: x\nname: b", 3, "already given on line 1"),
        ("name: a\ncommand: x\n---\nname: a\ncommand: y", 4, "already defined"),
        ("name: a\nenv:\n\tA: b", 3, "tab"),
        ("name: a\ncommand: echo a: b", 2, "quotes"),
        ("name: a\ncommand: !!python/object/apply:os.system [x]", 2, "tags"),
        ("name: a\ncommand: x\nreplicas: 100001", 3, "100,000"),
        ("name: a\ncommand: x\nreplicas: true", 3, "whole number"),
        ('name: a\ncommand: "a\\0b"', 2, "NUL"),
        ("name: a\ncommand: []", 2, "empty"),
        ("name: a\ncommand: x\nenv: [A=b]", 3, "{MODE: live}"),
        ("name: a\ncommand: x\nports: {a: {host: 80}, b: {host: 80}}", 3, "already taken"),
        ("name: a\ncommand: x\nports: {a-b: {}, a_b: {}}", 3, "PORT_A_B"),
        ("name: a\ncommand: x\nresources: {cpu: 2}\nlimits:\n  cpu: 1", 5, "less than the request"),
        ("name: a\ncommand: [echo, ${HOME}]", 2, "quotes round a variable"),
        ('name: a\ncommand: [x, "${PORT_HTPP}"]\nports: {http: {}}', 2, "`PORT_HTTP`"),
        ("name: a\ncommand: x\nconstraints:\n  - zone == a\n  - zone is b", 5, "KEY == VALUE"),
        ("name: a\ncommand: x\ntogether: require\nspread: {zone: require}", 4, "drop one"),
        ("name: a\ncommand: x\npolicy: bestfit", 3, "`best-fit`"),
        ("name: a\ncommand: café".encode("cp1252"), 2, "UTF-8"),
        pytest.param("a: " + "[" * 5000, 1, "nested", id="deep"),
        pytest.param("#" * (MIB + 1), None, "limit of 1Mi", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_advice(problems, content, line, advice):
    assert [(at, advice in message) for at, _, message in problems(content)] == [(line, True)]


def test_aliases_cannot_multiply_without_bound(problems):
    levels = "\n".join(f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12))
    [(_, _, message)] = problems(f"x-0: &a0 [lol]\n{levels}")
    assert "counting each alias" in message


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"purchase": "spot", "priority": "production"}, "below production"),
        ({"over_quota": "queue"}, "only a batch job"),
        ({"schedule": "@daily"}, "add kind: batch"),
        ({"kind": "batch", "schedule": "0 2 * *"}, "five fields"),
        ({"kind": "batch", "schedule": "0 25 * * *"}, "bad hour"),
        ({"kind": "batch", "schedule": "0 0 31 2 *"}, "not a schedule"),
        (
            {"kind": "batch", "schedule": {"cron": "@daily", "time_zone": "Europe/Berln"}},
            "did you mean `Europe/Berlin`",
        ),
        ({"kind": "batch", "gang": True, "parallelism": 2}, "all run at once"),
        ({"gang": True, "replicas": 5000}, "at most 2,048"),
        ({"after": "web"}, "after itself"),
    ],
)
def test_fields_about_sharing_that_contradict_each_other(fields, words):
    with pytest.raises(InvalidInputError, match=words):
        job_spec(**fields)


@pytest.mark.parametrize(
    ("fields", "priority"),
    [
        ({"kind": "system"}, "highest"),
        ({"purchase": "spot", "gang": True, "preemption": {"budget": "5%", "error_rate_limit": "off"}}, 100),
        (
            {
                "kind": "batch",
                "priority": "best_effort",
                "after": ["a", {"job": "b", "until": "healthy"}],
                "schedule": "@daily",
            },
            0,
        ),
    ],
)
def test_fields_about_sharing_read_back_as_written(fields, priority):
    written = write_job(spec := job_spec(**fields))
    assert (written["priority"], job_spec(**written)) == (priority, spec)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"health": {"http": "/"}}, "no port to check"),
        ({"health": {"port": "htp"}, "ports": {"http": {}}}, "did you mean `http`"),
        ({"liveness": {"command": "x", "http": "/"}}, "keep one"),
        ({"update": {"promote": "manual"}}, "add canary"),
        ({"image": "My Image"}, "not an image"),
        ({"container": {"user": "app"}}, "only a job with an `image`"),
        ({"image": "a", "args": ["x"]}, "with a command, add them to that"),
        ({"sidecars": {"name": "s", "image": "a"}}, "all containers or all processes"),
        ({"init": {"name": "s", "command": "x"}, "sidecars": {"name": "s", "command": "x"}}, "two parts are named s"),
        ({"sidecars": {"name": "s", "command": "x", "ready": {"http": "/"}}}, "no port to check"),
        ({"artifacts": {"a": {"url": "file:///etc/shadow", "sha256": "0" * 64}}}, "http or https"),
        ({"artifacts": {"a": {"url": "https://a.test/a"}}}, "sha256: this is required"),
        ({"image": "a", "volumes": {"data": "/scratch"}}, "would hide"),
        ({"image": "a", "container": {"shared": {"/a": "one"}, "mounts": {"/a/b": "/b"}}}, "overlap"),
        ({"image": "a", "container": {"shared": {"/a": "one", "/a/b": "two"}}}, "overlap"),
        ({"image": "a", "container": {"shared": {"/a": "../up"}}}, "not a valid name"),
        ({"volumes": {"data": "data"}, "gang": True}, "a gang moves as one"),
        ({"files": {"../up": "x"}}, "not a path under"),
        ({"files": {"/etc/passwd": "x"}}, "not a path under"),
        ({"files": {"conf": "x"}, "secrets": {"key": {"file": "conf/key"}}}, "overlap"),
        ({"env": {"A": "x"}, "secrets": {"key": {"env": "A"}}}, "set already"),
    ],
)
def test_mistakes_in_checks_files_and_secrets(fields, words):
    with pytest.raises(InvalidInputError, match=words):
        job_spec(**fields)


def test_a_checks_path_cannot_add_a_header():
    spec = job_spec(ports={"http": {}}, health={"http": "/a b\r\nX: y"})
    assert (spec.health.http, spec.health.port, job_spec(**write_job(spec))) == ("/a%20b%0D%0AX:%20y", "http", spec)


def test_rare_fields_are_written_only_where_they_are_set():
    assert {"shared", "image_defaults"}.isdisjoint(write_job(job_spec(image="a"))["container"])
    spec = job_spec(image="a", aliases=["db"], container={"shared": {"/a": "one"}, "image_defaults": True})
    assert job_spec(**write_job(spec)) == spec
