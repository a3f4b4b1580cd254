"""The JSON Schema of job files marks nothing that the reader accepts, and marks the usual mistakes."""

import json
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from jsonschema import Draft7Validator, Draft202012Validator
from ruamel.yaml import YAML

from packhorse.cli.main import packhorse
from packhorse.formats.jobfile.job import job_shape
from packhorse.formats.jobfile.reading import job_file_schema
from packhorse.formats.namespaces import namespace_shape
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.shapes import ListOf, MapOf, Record, TextOr
from packhorse.formats.schema.tree import from_data
from packhorse.plugins import Policies

SHAPE, VALIDATOR = job_shape(Policies()), Draft7Validator(job_file_schema())
JOB = {"name": "web", "command": "serve"}


def documents(text):
    return list(YAML(typ="safe").load_all(text))


def accepts(shape, value):
    try:
        shape.read(from_data(value))
    except InvalidInputError:
        return False
    return True


def printed(*arguments):
    done = CliRunner().invoke(packhorse, arguments, catch_exceptions=False)
    assert done.exit_code == 0
    return done.stdout


def test_it_is_a_schema_for_editors_and_its_job_is_one_for_openapi():
    Draft7Validator.check_schema(job_file_schema())
    Draft202012Validator.check_schema(SHAPE.schema())


def test_it_accepts_the_examples_and_what_check_makes_of_them():
    files = sorted(map(str, Path("examples").glob("*.yaml")))
    for document in (each for file in files for each in documents(Path(file).read_text())):
        VALIDATOR.validate(document)
    for file in (*files, "examples/imports/kubernetes.yaml", "examples/imports/compose.yaml"):
        for document in (*documents(printed("check", file)), json.loads(printed("check", file, "--json"))):
            VALIDATOR.validate(document)


def test_it_accepts_the_jobs_and_parts_of_jobs_in_the_docs():
    pages = (Path("README.md"), *Path("docs").rglob("*.md"))
    blocks = (block for page in pages for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.S))
    found = [each for block in blocks for each in documents(block) if isinstance(each, dict)]
    jobs = [each for each in found if len(each.keys() & SHAPE.fields.keys()) > len(each) / 2]
    assert len(jobs) >= 12
    for job in jobs:
        VALIDATOR.validate(JOB | job)


@pytest.mark.parametrize(
    "text",
    [
        "{name: web, command: serve, replicas: , resources: , env: , kind: , health: , after: , priority: }",
        "{name: web, image: nginx, command: , ports: {http: , admin: {host: }}, spread: {zone: }}",
        "{x-usual: &usual {cpu: 1}, name: web, command: serve, resources: {<<: *usual, x-why: [tests]}}",
        "{name: 2048, command: [sleep, 5], kind: Batch, replicas: '3', gang: yes, env: {DEBUG: true, N: 1.5}}",
        "{name: web, command: true, labels: {on: true}, spread: {host: off, zone: false}, together: false}",
        "{name: web, command: x, constraints: zone == a, sidecars: {name: s, command: y}, policy: {spread: zone}}",
    ],
)
def test_it_accepts_the_loose_forms_that_the_reader_does(text):
    (job,) = documents(text)
    assert accepts(SHAPE, job)
    for document in (job, [job, JOB], None):
        VALIDATOR.validate(document)


def scalars_of(shape):
    match shape:
        case Record():
            return [each for field in shape.fields.values() for each in scalars_of(field.shape)]
        case ListOf() | MapOf():
            return scalars_of(shape.item)
        case TextOr():
            return scalars_of(shape.text) + scalars_of(shape.other)
    return [shape]


def test_no_spelling_that_a_field_accepts_is_marked():
    spellings = """
        0 1 7 +7 7.0 1_000 0.5 .5 5e-1 500m 2cores 1vCPU 256Mi 1.5GB 1gib 4096B 2000k 5mi 5mb 100Mbit 1Gbps 12MB/s 1G
        1kb/s 30s 1H30M 250ms 2days 1.5minutes 15% 99.9% p95 true YES Off no none Unlimited never highest Batch
        best_effort on-demand run-once REQUIRE Memory / /a/b a.b a=b * UTC @daily unchecked
    """.split()  # noqa: SIM905
    values = (*spellings, "1 h 30 m", "2 Gi", "15 %", 0, 1, 7, 80, 0.5, 99.5, 2.0)
    for scalar in {id(each): each for each in scalars_of(SHAPE) + scalars_of(namespace_shape())}.values():
        validator = Draft7Validator(scalar.schema())
        is_prose = scalar.schema().get("type") == "string"  # such as a path, which nobody writes as a number
        wanted = (each for each in values if accepts(scalar, each) and (isinstance(each, str) or not is_prose))
        assert [each for each in wanted if not validator.is_valid(each)] == [], scalar.example


@pytest.mark.parametrize(
    "mistake",
    [
        *({"name": None}, {"name": "My App"}, {"command": None}, {"replica": 3}, {"cpu": 1}, {"kind": "daemon"}),
        *({"replicas": each} for each in (-1, 1.5, "three", [3])),
        *({"resources": {"memory": each}} for each in (512, "512", "100m", "1 gig")),
        *({"resources": {"cpu": "half"}}, {"resources": {"requests": {"cpu": 1}}}, {"limits": {"memory": 512}}),
        *({"priority": "urgent"}, {"priority": 400}, {"gang": "maybe"}, {"stop_grace": 30}, {"max_runtime": "soon"}),
        *({"env": ["A=b"]}, {"env": {"1A": "b"}}, {"env": {"A": None}}, {"ports": [80]}, {"ports": {"http": 80}}),
        *({"health": {"http": "healthz"}}, {"update": {"max_error_rate": 5}}, {"spread": {"zone": True}}),
        *({"sidecars": [{"command": "x"}]}, {"policy": [{"binpack": "ram"}]}, {"after": ["Fetch Data"]}),
    ],
    ids=str,
)
def test_it_marks_the_usual_mistakes(mistake):
    assert not accepts(SHAPE, JOB | mistake)
    assert not VALIDATOR.is_valid(JOB | mistake)
    assert not VALIDATOR.is_valid([JOB, JOB | mistake])
