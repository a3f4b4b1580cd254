"""Reads jobs' past use from a CSV file that has a row for each task at each time."""

import re
from collections import defaultdict
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median_low

from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.table import CsvColumn, Row, read_table, whole_number
from packhorse.model.instants import parse_instant
from packhorse.model.job import JobKey
from packhorse.model.names import JOB_NAME, did_you_mean
from packhorse.model.quantities import format_duration, parse_size
from packhorse.model.usage import Sample

LONGEST_SAMPLE_S = 3600
MOST_CORES, MOST_BYTES = 1000, 2**50  # for one task
_LEAST_PEAK_BYTES = 100_000  # no program runs in less, so smaller numbers cannot be bytes
_FEWEST_GAPS = 3  # a task needs this many gaps between rows to have its own sampling interval
_MOST_PROBLEMS = 100
_NUMBER = r"\+?((?:[0-9]{1,20}(?:[.,][0-9]{0,30})?|[.,][0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?)"
_PARTS_OF_A_CORE = {"m": 10**3, "u": 10**6, "n": 10**9} | dict.fromkeys(("", "core", "cores"), 1)
_whole_bytes = whole_number(MOST_BYTES)


@lru_cache(2**16)
def _time(cell: str) -> float:
    if not re.fullmatch(r"[0-9]{9,19}([.,][0-9]{1,9})?", cell):
        try:
            return parse_instant(re.sub(r"\s*(UTC|GMT|z)$", "Z", cell))
        except ValueError:
            raise ValueError(
                f"{cell[:40]!r} is not a time; write one such as 2027-03-01T09:00Z, or Unix seconds in full"
            ) from None
    seconds = float(cell.replace(",", "."))
    while seconds > 2**35:  # milliseconds, microseconds or nanoseconds
        seconds /= 1000
    return seconds


def _cpu(cell: str) -> int:
    """Parse CPU into millicores. A comma in a number of cores is a decimal comma, since no task has thousands."""
    match = re.fullmatch(_NUMBER + r"\s*([a-z]*)", cell)
    if not match or match[2] not in _PARTS_OF_A_CORE:
        raise ValueError(f"{cell[:40]!r} is not an amount of CPU; write cores, such as 0.5 or 500m")
    if _PARTS_OF_A_CORE[match[2]] > 1:
        _refuse_grouping(cell)
    cores = Decimal(match[1].replace(",", ".")) / _PARTS_OF_A_CORE[match[2]]
    if cores >= MOST_CORES:
        raise ValueError(f"{cell} is {MOST_CORES:,} cores or more; for thousandths of a core, write {match[1]}m")
    return round(cores * 1000)


def _memory(cell: str) -> int:
    if re.search(r"[A-Za-z]$", cell):
        _refuse_grouping(cell)
        size = parse_size(cell.replace(",", "."))
    elif re.fullmatch(r"[0-9]{4,16}[.,][0-9]{1,30}", cell):  # an average, with a fraction of a byte
        size = round(float(cell.replace(",", ".")))
    else:
        try:
            size = _whole_bytes(cell)
        except ValueError:
            raise ValueError(f"{cell[:40]!r} is not a size; write bytes, or one such as 256Mi") from None
    if size > MOST_BYTES:
        raise ValueError(f"{cell} is more than the most for one task, 1Pi")
    return size


def _refuse_grouping(cell: str) -> None:
    if re.fullmatch(r"[1-9][0-9]{0,2},[0-9]{3}\s*[A-Za-z]+", cell):
        raise ValueError(f"{cell} could be {cell.replace(',', '.')} or {cell.replace(',', '')}; write one of those")


def read_usage(
    path: str | Path, namespace: str, job: str | None = None, step_s: float | None = None
) -> dict[JobKey, list[Sample]]:
    """Read each job's samples.

    `namespace` and `job` are the defaults for rows that name none. If `job` is given, the rows of other jobs are
    ignored.
    """
    name = lru_cache(None)(JOB_NAME.check)
    columns = {
        "job": CsvColumn(str if job else name, job, aliases=("job_name",)),
        "namespace": CsvColumn(str if job else name, namespace),
        "task": CsvColumn(str, "", aliases=("pod", "replica")),
        "time": CsvColumn(_time, aliases=("timestamp",)),
        "cpu": CsvColumn(_cpu, aliases=("cpu_cores", "cores")),
        "memory": CsvColumn(_memory, aliases=("memory_bytes", "mem")),
    }
    try:
        jobs = defaultdict[JobKey, list[Row]](list)
        for row in read_table(path, columns):
            jobs[JobKey(row.values["namespace"], row.values["job"])].append(row)
        if not jobs:
            raise invalid("there are no samples below the header")
        chosen = [_choose(list(jobs), JobKey(namespace, job))] if job else list(jobs)
        return {key: _samples(key, jobs[key], step_s) for key in chosen}
    except InvalidInputError as error:
        raise error.in_file(str(path)) from None


def _choose(found: list[JobKey], wanted: JobKey) -> JobKey:
    if wanted in found:
        return wanted
    elsewhere = (f"did you mean `-n {each.namespace}`?" for each in found if each.name == wanted.name)
    advice = next(elsewhere, "") or did_you_mean(wanted.name, (each.name for each in found))
    raise invalid(f"there are no rows for {wanted}; {advice or 'leave JOB out to seed every job in the file'}")


def _samples(key: JobKey, rows: list[Row], step_s: float | None) -> list[Sample]:
    if 0 < (peak := max(rows, key=lambda row: row.values["memory"])).values["memory"] < _LEAST_PEAK_BYTES:
        message = f"{key} peaks at {peak.values['memory']:,} bytes; if these are not bytes, add a unit, as in 256Mi"
        raise InvalidInputError([Problem(message, peak.line, "memory")])
    lengths_s = _lengths_s(key, rows, step_s)
    return [Sample(each["time"], lengths_s[each["task"]], each["cpu"], each["memory"]) for _, each in rows]


def _lengths_s(key: JobKey, rows: list[Row], step_s: float | None) -> dict[str, float]:
    """Return the length of each task's samples, which is the median gap between its rows.

    A task with few rows gets the median gap of all the job's tasks.
    """
    lines, problems = defaultdict[str, dict[float, int]](dict), []
    for line, values in rows:
        # If no task is named, rows with the same time belong to different tasks.
        if (first := lines[values["task"]].setdefault(values["time"], line)) != line and values["task"]:
            problems.append(Problem(f"line {first} has this task at this time too; keep one, or their sum", line))
    if problems:
        raise InvalidInputError(problems[:_MOST_PROBLEMS])
    if step_s:
        return dict.fromkeys(lines, step_s)
    gaps = {task: [later - earlier for earlier, later in pairwise(sorted(times))] for task, times in lines.items()}
    if not (all_gaps := [gap for each in gaps.values() for gap in each]):
        raise invalid(f"no task of {key} has two rows, so say how long a sample is, as in --step 5m", rows[0].line)
    if (usual_s := median_low(all_gaps)) > LONGEST_SAMPLE_S:
        apart = format_duration(usual_s)
        raise invalid(f"the rows of {key} are {apart} apart, but a sample is 1h at most; give --step", rows[0].line)
    own_s = {task: median_low(each) if len(each) >= _FEWEST_GAPS else usual_s for task, each in gaps.items()}
    return {task: each if each <= LONGEST_SAMPLE_S else usual_s for task, each in own_s.items()}
