"""Opens the snapshots that earlier releases saved."""

import pytest

from packhorse.cli.cell.offline import answer
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.snapshot import FORMAT, read_snapshot
from packhorse.wire.api import WhatIf
from tests.frozen.freeze_snapshot import SAMPLES


def test_the_present_format_has_a_sample():
    assert (SAMPLES / f"{FORMAT}.snapshot").exists(), "run `python -m tests.frozen.freeze_snapshot`"


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*.snapshot")), ids=lambda sample: sample.name)
def test_a_saved_snapshot_still_answers_questions(sample):
    forecast = answer(sample, WhatIf(lose=["rack == r0"], buy=[]))
    jobs = {each.name: each for each in forecast.jobs}
    assert (forecast.lost, forecast.pending_before, jobs["db"].down) == (["m0", "m1"], 3, 1)
    assert {each.task for each in jobs["web"].placed if each.machine in ("m2", "m3")} == {0, 2}
    assert [(each.gpus, each.count) for each in forecast.buy.machines] == [(2, 4)]


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (lambda content: content[:-3], "damaged"),
        (lambda content: content[:100] + b"\0\0" + content[102:], "damaged"),
        (lambda content: content.replace(b"snapshot 1", b"snapshot 999"), "upgrade Packhorse"),
        (lambda content: b"", "not a snapshot"),
    ],
)
def test_a_snapshot_that_is_damaged_or_too_new_is_refused(spoil, advice, tmp_path):
    (path := tmp_path / "spoilt").write_bytes(spoil((SAMPLES / "1.snapshot").read_bytes()))
    with pytest.raises(InvalidInputError, match=advice):
        read_snapshot(path)
