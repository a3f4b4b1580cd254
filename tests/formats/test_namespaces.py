import pytest

from packhorse.formats.namespaces import merged, read_namespace, read_namespace_file, write_namespace
from packhorse.formats.schema.problems import InvalidInputError

EVERYTHING = {
    "name": "team",
    "max_priority": "batch",
    "grants": [],
    "default_memory_limit": "2Gi",
    "quota": {"best_effort": {"gpu": 2.5, "tasks": 0}, "production": {"cpu": 8, "until": "2027-03-01T09:00+01:00"}},
    "reserved": {"count": 2, "resources": {"cpu": 4, "memory": "8Gi", "gpu": 1}, "constraints": "zone == a"},
    "preemption_budget": "12.5%",
    "error_rate_limit": "off",
    "job_bounds": {"min_budget": 0},
}


def test_what_is_written_reads_back_the_same():
    spec = read_namespace(EVERYTHING)
    assert (spec.max_priority, spec.grants, spec.quota["best-effort"].limits) == (199, (), (None, None, None, 2500, 0))
    assert read_namespace(write_namespace(spec)) == spec


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("preemption_budget: 0.15", r"team.yaml:1: preemption_budget: .*did you mean 15%"),
        ("preemption_budget: 150%", "from 0% to 100%"),
        ("quota:\n  prod: {cpu: 1}", "team.yaml:2: quota.prod: .* not one of"),
        ("quota: {batch: {memory: 8}}", "unit"),
        ("quota: {batch: {from: 2027-01-01, until: 2026-01-01}}", "later than"),
        ("quota: {batch: {until: tomorrow}}", "not a time"),
        ("reserved: {resources: {cpu: 1, memory: 1Gi, gpu: 0.5}}", "whole devices"),
        ("quota: {best-effort: {cpu: 1}, best_effort: {gpu: 1}}", "given twice"),
        ("name: other", "another namespace"),
        ("", "one mapping"),
    ],
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, words):
    (tmp_path / "team.yaml").write_text(text)
    with pytest.raises(InvalidInputError, match=words):
        read_namespace_file(tmp_path / "team.yaml", "team")


def test_a_patch_merges_replaces_and_removes():
    def patched(**patch):
        return read_namespace(merged(write_namespace(read_namespace(EVERYTHING)), patch))

    spec = patched(quota={"best_effort": {"cpu": 1, "tasks": None}, "production": None}, grants="process")
    assert ([each.limits for each in spec.quota.values()], spec.grants) == (
        [(1000, None, None, 2500, None)],
        ("process",),
    )
    with pytest.raises(InvalidInputError, match="did you mean `cpu`"):
        patched(quota={"production": {"cpus": None}})
