"""Implements `seed`, which loads jobs' usage history from a CSV file or from Prometheus."""

import sys
from contextlib import closing

import click

from packhorse.cli.cell.prometheus import Prometheus
from packhorse.cli.terminal import options
from packhorse.cli.terminal.output import progress, say, show_json, show_table, span
from packhorse.client import Client, Sample, Seeded
from packhorse.formats.schema.problems import InvalidInputError
from packhorse.formats.schema.text import read_text
from packhorse.formats.usage import promql
from packhorse.formats.usage.csv_samples import LONGEST_SAMPLE_S, read_usage
from packhorse.model.job import JobKey
from packhorse.model.names import JOB_NAME
from packhorse.model.quantities import MIB, parse_duration
from packhorse.model.sizing import DAY_S, HISTORY_DAYS
from packhorse.model.usage import INTERVAL_S


def _step(text: str) -> int:
    if not 1 <= (seconds := parse_duration(text)) <= LONGEST_SAMPLE_S or seconds % 1:
        raise ValueError("a step is whole seconds, from 1s to 1h")
    return int(seconds)


def _last(text: str) -> float:
    if not INTERVAL_S <= (seconds := parse_duration(text)) <= HISTORY_DAYS * DAY_S:
        raise ValueError(f"write from 5m to {HISTORY_DAYS}d, which is all the history that is kept")
    return seconds


def _token(path: str) -> str:
    try:
        return read_text(path, MIB).strip()
    except InvalidInputError as error:
        raise error.in_file(path) from None


@click.command()
@click.argument("job", required=False, type=options.Parsed("job", JOB_NAME.check), shell_complete=options.complete_job)
@click.option(
    "--csv",
    "file",
    type=options.FILE,
    metavar="FILE",
    help="Read the samples from this CSV file. Its columns are job, time, cpu and memory.",
)
@click.option(
    "--prometheus",
    "url",
    metavar="URL",
    help="Query the Prometheus server at this URL. The URL may include USER:PASSWORD@.",
)
@click.option(
    "--selector",
    "selectors",
    multiple=True,
    type=options.Parsed("labels", promql.parse_selector),
    help="Select the job's pods in cAdvisor's metrics by these labels, such as 'namespace=shop,pod=~web-.*'.",
)
@click.option(
    "--cpu-query", metavar="PROMQL", help="Use this query for CPU. It must return cores, with one series for each task."
)
@click.option(
    "--memory-query",
    metavar="PROMQL",
    help="Use this query for memory. It must return bytes, with the same series as the CPU query.",
)
@click.option(
    "--last", type=options.Parsed("duration", _last), help="Query Prometheus for this much history. The default is 30d."
)
@click.option(
    "--token-file",
    "token",
    type=options.Parsed("file", _token),
    help="Read a bearer token for Prometheus from this file.",
)
@click.option(
    "--ca-file",
    metavar="FILE",
    help="Verify the certificate of Prometheus with the certificate authority in this file.",
)
@click.option(
    "--step",
    type=options.Parsed("duration", _step),
    help="Treat each sample as this long. The default is the spacing of the rows in a CSV file, or 5m for Prometheus.",
)
@options.namespace
@options.as_json
def seed(
    job: str | None,
    file: str | None,
    url: str | None,
    selectors: tuple[list[str], ...],
    cpu_query: str | None,
    memory_query: str | None,
    last: float | None,
    token: str | None,
    ca_file: str | None,
    step: int | None,
    namespace: str | None,
    as_json: bool,
) -> None:
    """Load usage history from another system, so that jobs are sized by it from their first run.

    With --prometheus, JOB is the job that gets the history. With --csv, JOB is optional, and limits the import to the
    rows of that job.

    \b
      packhorse seed --csv usage.csv
      packhorse seed web --prometheus http://HOST:9090 --selector 'namespace=shop,pod=~web-.*'
    """
    if (file is None) == (url is None):
        raise click.UsageError("give either --csv FILE or --prometheus URL")
    if url is None and (selectors or cpu_query or memory_query or last or token or ca_file):
        raise click.UsageError("of the options for Prometheus, --csv takes only --step")
    if url is not None and not job:
        raise click.UsageError("--prometheus needs the JOB whose history this is")
    if url is not None and bool(selectors) == bool(cpu_query and memory_query):
        raise click.UsageError("give either a --selector for the job's pods, or both --cpu-query and --memory-query")
    with Client.from_environment() as cell:
        namespace = namespace or cell.default_namespace
        if url is not None and job:
            cell.seed(job, [], namespace=namespace)  # checks the token's rights before the slow queries
            matchers = [matcher for selector in selectors for matcher in selector]
            step = step or INTERVAL_S
            queries = cpu_query or promql.cpu_query(matchers, step), memory_query or promql.memory_query(matchers, step)
            samples = _fetch(Prometheus(url, token, ca_file), queries, last or HISTORY_DAYS * DAY_S, step)
            histories = {JobKey(namespace, job): samples}
        else:
            histories = read_usage(file or "", namespace, job, step)
        with progress() as draw:
            results = cell.seed_jobs(histories.items(), on_progress=lambda done, total: draw("requests", done, total))
    (show_json if as_json else _show)(results)
    if any(each.out_of_range for each in results):
        say(f"Samples from the future, or from over {HISTORY_DAYS} days ago, are out of range and were left out.")
    if not any(each.added or each.known for each in results):
        sys.exit(1)


def _fetch(server: Prometheus, queries: tuple[str, str], span_s: float, step_s: int) -> list[Sample]:
    with closing(server), progress() as draw:
        samples = server.samples(*queries, span_s, step_s, lambda done, total: draw("steps", done, total))
    for warning in server.warnings:
        say(f"Prometheus warns: {warning}")
    return samples


def _show(results: list[Seeded]) -> None:
    show_table(
        ("job", "samples added", "already known", "out of range", "history"),
        (
            (
                JobKey(each.namespace, each.name),
                *(f"{number:,}" for number in (each.added, each.known, each.out_of_range)),
                span(each.history_s),
            )
            for each in results
        ),
    )
