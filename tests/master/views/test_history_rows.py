import csv
import io
from datetime import UTC, datetime

import pytest

from packhorse.master.views import unmet
from packhorse.model import event as events
from packhorse.model.audit import AuditEntry
from packhorse.model.instants import parse_moment
from packhorse.model.secret import Secret
from packhorse.wire import api
from packhorse.wire.tables import csv_rows
from tests.rigs.harness import Harness, job_spec, machine


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@x", " =x", "\tx", "\r=x"])
def test_text_that_a_spreadsheet_would_run_stays_text(text):
    row = api.ChangeRecord(at=datetime.now(UTC), token="t", action="a", namespace=None, subject='a,"b\n', detail=text)
    assert [each[3:] for each in csv.reader(io.StringIO(csv_rows([row]), newline=""))] == [["", 'a,"b\n', f"'{text}"]]


@pytest.mark.parametrize(
    "text",
    [
        "2027-01-15T07:00Z",
        "2027-01-15 07:00",
        "2027-01-15T09:00+02:00",
        "2027-01-15T09:00 02:00",
        "1799996400.0",
        "1h",
        "60m ago",
    ],
)
def test_a_time_may_be_written_in_several_ways(text):
    assert parse_moment(text, 1_800_000_000) == 1_799_996_400


@pytest.mark.parametrize("text", ["", "yesterday", "12", "nan", "1e99", "2027-13-01", "5 parsecs"])
def test_text_that_is_not_a_time_is_refused(text):
    with pytest.raises(ValueError, match=r"write|unit"):
        parse_moment(text, 1_800_000_000)


def test_the_alarm_is_for_long_waits_that_more_machines_would_end():
    harness = Harness(machine("a"))
    harness.run("full", kind="batch", replicas=2, resources={"cpu": 4})
    harness.run("typo", constraints=["zone == nowhere"])
    assert unmet.starved_bands(harness.cell) == set()
    harness.wait(301)
    assert unmet.starved_bands(harness.cell) == {"batch"}
    assert {(want.zone, tasks) for want, tasks in unmet.waiting_now(harness.cell).items()} == {
        (None, 1),
        ("nowhere", 1),
    }


def test_only_requests_that_change_something_are_audited_and_without_their_values():
    harness, submit = Harness(machine("a")), events.Submit([job_spec(env={"PASSWORD": "hush"})])
    for event in (submit, submit, events.PutSecret(Secret("default", "key", b"hush", True, 0))):
        harness.controller.handle_for("ci", event, harness.now)
    harness.settle()
    audit_entries = [each for each in harness.changes if isinstance(each, AuditEntry)]
    assert [(e.by, e.action, e.subject) for e in audit_entries] == [
        ("ci", "job.submit", "web"),
        ("ci", "secret.set", "key"),
    ]
    assert "hush" not in repr(audit_entries)
