import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.fuzz import faults, samples_in
from packhorse.client import InvalidJobError
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.schema.tidy_yaml import write_yaml
from packhorse.formats.schema.tree import from_yaml
from tests.rigs.real import packhorse

POD = """\
apiVersion: v1
kind: Pod
metadata: {name: pod}
spec:
  containers:
    - {name: app, image: app, envFrom: [secretRef: {name: db}], tty: true}
---
{apiVersion: v1, kind: Secret, metadata: {name: db}, stringData: {WORD: hunter2}}
"""


def test_a_folder_is_read_at_any_depth_by_what_its_files_hold(bench):
    bench.write("a/pod.json", POD)
    bench.write("compose.yaml", "services: {web: {image: web}}")
    bench.write("compose.override.yaml", "services: {web: {image: newer}}")
    bench.write("own.yml", "{name: own, command: 'true'}")
    bench.write("b.nomad", '# a job\njob "b" {\ntask "t" {\ndriver = "exec"\nconfig { command = "/b" }\n}\n}')
    bench.write("prometheus.yml", "scrape_configs: []")
    bench.write(".github/ci.yaml", "services: {db: {image: db}}")
    jobs = bench.read(bench.folder)
    assert (sorted(jobs), jobs["web"]["image"]) == (["b", "own", "pod", "web"], "newer")
    assert "prometheus.yml: skipped: it is of no format that holds jobs" in bench.notes


def test_two_formats_cannot_both_define_a_job(bench):
    assert "pod is already defined at file:3" in bench.refusal(POD, "services: {pod: {image: web}}")


@pytest.mark.real
def test_import_prints_jobs_and_tells_the_rest_on_standard_error():
    done = packhorse("import", "-", input=POD)
    assert (done.returncode, done.stdout) == (0, "name: pod\nimage: app\nsecrets:\n  db-word: {env: WORD}\n")
    assert "-:6: spec.containers[0].tty: not carried over\n" in done.stderr
    assert "hunter2" not in done.stderr


@pytest.mark.real
def test_a_refusal_prints_no_job_unless_partial():
    text = "services: {web: {image: 'web:${TAG}'}, built: {build: .}, mine: {image: x, env_file: README.md}}"
    done = packhorse("import", "-", "--var", "TAG=2", input=text)
    assert (done.returncode, done.stdout, "standard input has no folder" in done.stderr) == (2, "", True)
    done = packhorse("check", "-", "--var", "TAG=2", "--partial", "--json", input=text)
    assert (done.returncode, [each["image"] for each in json.loads(done.stdout)]) == (0, ["web:2"])


def test_damaged_files_and_values_are_refused_and_never_crash(monkeypatch):
    def crashes():
        return [each for each in faults(samples_in(Path("examples/imports")), range(100)) if "took over" not in each]

    assert crashes() == []
    monkeypatch.setattr(Entry, "give_up", lambda entry, why: None)
    assert crashes()


@given(st.lists(st.text(":?-#!&*,[]{}<>|'\"%@` \n\t\\a1.~é\x1b\u2028", max_size=6), max_size=4))
def test_what_is_printed_reads_back_as_it_was(words):
    write_yaml(
        [job := {"args": words, "env": {f"A{at}": each for at, each in enumerate(words)}, "a": "".join(words)}],
        printed := io.StringIO(),
    )
    assert [each.plain() for each in from_yaml(printed.getvalue())[0]] == [job]


@pytest.mark.parametrize("name", ["compose.yaml", "kubernetes.yaml", "ecs.json"])
def test_no_value_can_be_changed_without_a_change_in_the_jobs_or_in_what_is_said(bench, name):
    def outcome():
        try:
            return bench.jobs("\n---\n".join(map(json.dumps, documents))), bench.secrets, [*bench.notes]
        except InvalidJobError as error:
            return str(error)

    def leaves(value, path=()):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield from [(value, key, path)] if isinstance(value[key], str) else leaves(value[key], (*path, key))

    documents = [each.plain() for each in from_yaml(Path("examples/imports", name).read_text())[0]]
    before, unnoticed = outcome(), set()
    for holder, key, path in list(leaves(documents)):
        old, holder[key] = holder[key], "7"
        unnoticed |= {"matchLabels" if "matchLabels" in path else key} if outcome() == before else set()
        holder[key] = old
    assert unnoticed <= {"apiVersion", "matchLabels", "name"}
