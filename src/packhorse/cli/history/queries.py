"""`history`."""

import sys
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import click
from msgspec import Struct

from packhorse.cli.history.columns import COLUMNS
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import progress, say, show_csv, show_json_list, show_table
from packhorse.client import (
    ChangeRecord,
    Client,
    DecisionRecord,
    Difference,
    History,
    MeteredUse,
    Neighbour,
    Occupancy,
    PolicyVersion,
    PreemptionRecord,
    UnmetDemand,
    Verification,
)
from packhorse.model.decision import Outcome
from packhorse.model.instants import format_instant, parse_moment
from packhorse.model.quantities import count

_MOST_IN_A_TABLE = 10_000
_MOMENT = options.Parsed("time", lambda text: parse_moment(text, time.time()))
_job = click.option(
    "--job",
    "target",
    type=options.JOB_AND_TASK,
    help="Show only this job, or this one task. Without --namespace, the job is in your own namespace.",
)
_machine = click.option("--machine", metavar="NAME", help="Show only this machine.")
_namespace = click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    help="Show only this namespace. The default is every namespace that your token can see.",
)

_Question = Callable[..., Iterator[Any]]


@click.group()
def history() -> None:
    """Query the cell's record of decisions, placements and changes.

    Write a time in ISO 8601, such as 2027-03-01T09:00Z, or as an age, such as 2h. A time without a zone is in UTC.
    """


def _listing(kind: type[Struct]) -> Callable[[_Question], click.Command]:
    """Makes a command of a function that returns rows, and gives it what all of them share."""

    def make(question: _Question) -> click.Command:
        @history.command(question.__name__, help=question.__doc__, params=click.command()(question).params)
        @click.option(
            "--from",
            "start",
            type=_MOMENT,
            help="Start at this time. Write an ISO 8601 time, such as 2027-03-01T09:00Z, or an age, such as 2h.",
        )
        @click.option(
            "--to",
            "end",
            type=_MOMENT,
            help="End at this time. Write an ISO 8601 time, such as 2027-03-01T09:00Z, or an age, such as 2h.",
        )
        @click.option("--limit", type=click.IntRange(1, 10**12), metavar="N", help="Show only the first N rows.")
        @options.as_json
        @click.option("--csv", "as_csv", is_flag=True, help="Print the result as CSV.")
        def command(limit: int | None, as_json: bool, as_csv: bool, **asked: Any) -> None:
            if as_json and as_csv:
                raise click.UsageError("give either --json or --csv")
            if asked["end"] is not None and (asked["start"] or 0) > asked["end"]:
                raise click.UsageError("--from is later than --to; swap them")
            if "target" in asked:
                asked["job"], asked["task"] = asked.pop("target") or (None, None)
            with Client.from_environment() as cell:
                rows = question(cell.history, **asked)
                _show(kind, islice(rows, limit), as_json=as_json, as_csv=as_csv)
                if kind is not PolicyVersion:  # which never expire
                    _warn_of_exports(cell.history, asked["start"] or 0)
            if isinstance(rows, _Verifying):
                rows.conclude()

        return command

    return make


def _warn_of_exports(record: History, from_s: float) -> None:
    if (cut := record.extent().whole_from) and from_s < cut.timestamp():
        say(f"History before {format_instant(cut.timestamp())} has been exported, and is left out of this answer.")


def _show(kind: type[Struct], rows: Iterator[Any], *, as_json: bool, as_csv: bool) -> None:
    if as_json:
        show_json_list(rows)
    elif as_csv:
        show_csv(kind, rows)
    elif first := list(islice(rows, _MOST_IN_A_TABLE)):
        columns = COLUMNS[kind]
        show_table(list(columns), ([cell(row) for cell in columns.values()] for row in first))
        if next(rows, None):
            say(f"Only the first {_MOST_IN_A_TABLE:,} are shown. Narrow it with --from, or use --csv or --json.")
    elif kind is not Difference:
        say("The record holds nothing of the kind.")


@_listing(DecisionRecord)
@_job
@_machine
@click.option(
    "--outcome",
    "outcomes",
    multiple=True,
    type=click.Choice([each.value for each in Outcome]),
    help="Show only decisions with this outcome. Repeat the option for several.",
)
@_namespace
def decisions(record: History, **asked: Any) -> Iterator[DecisionRecord]:
    """Show scheduling decisions, with their reasons.

    With --job JOB/TASK, this shows every decision about one task.
    """
    return record.decisions(**asked)


@_listing(Occupancy)
@_machine
@_job
@_namespace
def occupancy(record: History, **asked: Any) -> Iterator[Occupancy]:
    """Show which tasks ran on each machine, and when."""
    return record.occupancy(**asked)


@_listing(Neighbour)
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    help="Show the neighbours of this namespace. The default is the namespace in client.toml, or else `default`.",
)
@_machine
def neighbours(record: History, **asked: Any) -> Iterator[Neighbour]:
    """Show the jobs that shared a machine with a namespace.

    This needs a token for the whole cell.
    """
    return record.neighbours(**asked)


@_listing(PreemptionRecord)
@_job
@_machine
@_namespace
def preemptions(record: History, **asked: Any) -> Iterator[PreemptionRecord]:
    """Show each preemption, its cause and the notice given."""
    return record.preemptions(**asked)


@_listing(PolicyVersion)
def policies(record: History, **asked: Any) -> Iterator[PolicyVersion]:
    """Show each policy's versions, and when they were in use."""
    return record.policies(**asked)


@_listing(ChangeRecord)
@click.option("--token", metavar="NAME", help="Show only changes that were made with the token of this name.")
@click.option(
    "--subject",
    metavar="NAME",
    help="Show only changes to the job, machine, namespace, token, secret or webhook of this name.",
)
@_namespace
def changes(record: History, **asked: Any) -> Iterator[ChangeRecord]:
    """Show the audit log of who changed what."""
    return record.changes(**asked)


@_listing(UnmetDemand)
@_namespace
def unmet(record: History, **asked: Any) -> Iterator[UnmetDemand]:
    """Show the demand for which the cell had no room.

    Without --from, the answer covers one day.
    """
    return record.unmet(**asked)


@_listing(MeteredUse)
@_namespace
def metering(record: History, **asked: Any) -> Iterator[MeteredUse]:
    """Show the CPU, memory and GPU hours of each namespace."""
    return record.metering(**asked)


class _Verifying:
    """The differences as they are found, and then the verdict."""

    def __init__(self, news: Iterator[Verification], policy: str | None) -> None:
        self._policy, self._last, self._differences = policy, Verification(), self._follow(news)

    def __iter__(self) -> "_Verifying":
        return self

    def __next__(self) -> Difference:
        return next(self._differences)

    def _follow(self, news: Iterator[Verification]) -> Iterator[Difference]:
        with progress() as report:
            for self._last in news:
                report("decisions made again", self._last.checked, self._last.checked)
                yield from self._last.differences

    def conclude(self) -> None:
        last = self._last
        verdict = f"would have been different with {self._policy}" if self._policy else "came out differently"
        so_far = "" if last.done else ", before it was stopped"
        say(f"{count(last.checked, 'decision')} made again, of which {last.different or 'none':} {verdict}{so_far}.")
        if last.outdated:
            say(f"Not checked: {count(last.outdated, 'decision')} made by other versions of the policies.")
        sys.exit(1 if last.different and not self._policy else 0)


@_listing(Difference)
@click.option(
    "--policy",
    metavar="POLICY",
    help="Show which decisions would have been different if this had been the cell's policy.",
)
def verify(record: History, **asked: Any) -> Iterator[Difference]:
    """Replay recorded decisions, and show any that differ.

    This needs an operator's token. Without --policy, the exit status is 1 if a decision differs.
    """
    return _Verifying(record.verify(**asked), asked["policy"])
