"""Reads CSV lists of machines and tasks that have the columns of Alibaba's GPU cluster trace."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from packhorse.formats.jobfile.sharing import priority_shape
from packhorse.formats.schema.problems import InvalidInputError, Problem, invalid
from packhorse.formats.schema.table import CsvColumn, Row, read_table, whole_number
from packhorse.model.job import Resources
from packhorse.model.machine import MAX_GPUS, MachineSpec
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.quantities import MIB, WHOLE_GPU_MILLI
from packhorse.model.sizing import CpuMemory

_AMOUNTS = {"cpu_milli": CsvColumn(whole_number(10**9)), "memory_mib": CsvColumn(whole_number(2**36))}
_MACHINES = {
    "sn": CsvColumn(str, aliases=("name",)),
    **_AMOUNTS,
    "gpu": CsvColumn(whole_number(MAX_GPUS), 0, aliases=("gpus",)),
    "model": CsvColumn(str, "", aliases=("gpu_model",)),
}
_TASKS = {
    "name": CsvColumn(str, aliases=("sn",)),
    **_AMOUNTS,
    "num_gpu": CsvColumn(whole_number(10**6), -1, aliases=("gpus", "gpu")),
    "gpu_milli": CsvColumn(whole_number(WHOLE_GPU_MILLI), -1),
    "gpu_spec": CsvColumn(str, ""),
}

_QUALITIES = {"ls": True, "guaranteed": True, "burstable": True, "be": False, "besteffort": False}


def _is_production(cell: str) -> bool:
    if (word := cell.casefold()) in _QUALITIES:
        return _QUALITIES[word]
    try:
        return int(priority_shape(lambda band: band.lowest).parse(cell)) >= PRODUCTION_PRIORITY
    except ValueError as error:
        raise ValueError(f"{error}, LS, Guaranteed, Burstable, BE") from None


_SHARING = {
    "priority": CsvColumn(_is_production, False, aliases=("qos",)),
    "namespace": CsvColumn(str, "", aliases=("tenant", "user")),
    "cpu_used_milli": CsvColumn(_AMOUNTS["cpu_milli"].parse, -1),
    "memory_used_mib": CsvColumn(_AMOUNTS["memory_mib"].parse, -1),
}


_SECONDS = whole_number(2**40)
_TIMES = {
    "job": CsvColumn(str, ""),
    "arrives_s": CsvColumn(_SECONDS, aliases=("creation_time",)),
    "leaves_s": CsvColumn(_SECONDS, math.inf, aliases=("deletion_time",), in_header=True),
}


class TraceTask(NamedTuple):
    """One row of a list of tasks."""

    name: str
    resources: Resources
    production: bool = False
    namespace: str = ""
    use: CpuMemory | None = None


class TimedTask(NamedTuple):
    """One row of a list of tasks that come and go."""

    task: TraceTask
    job: str
    arrives_s: float
    leaves_s: float  # infinite if it never leaves


@contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    """Add the file's name to any InvalidInputError."""
    try:
        yield
    except InvalidInputError as error:
        raise error.in_file(str(path)) from None


def _refuse_total(rows: list[Row], name: str) -> None:
    if len(rows) > 1 and re.fullmatch(r"(grand )?(totals?|sum):?", rows[-1].values[name].lower()):
        raise invalid("this looks like a row of totals; delete it, or give it another name", rows[-1].line)


def read_machines(path: str | Path) -> list[MachineSpec]:
    with _naming(path):
        rows, lines = read_table(path, _MACHINES), dict[str, int]()
        if not rows:
            raise invalid("there are no machines below the header")
        _refuse_total(rows, "sn")
        if repeats := [row for row in rows if lines.setdefault(row.values["sn"], row.line) != row.line]:
            raise InvalidInputError(
                Problem(f"{values['sn']} is already on line {lines[values['sn']]}; rename one", line, "sn")
                for line, values in repeats
            )
    return [
        MachineSpec(
            name=values["sn"],
            cpu_milli=values["cpu_milli"],
            memory_bytes=values["memory_mib"] * MIB,
            gpus=values["gpu"],
            gpu_model=values["model"],
        )
        for _, values in rows
    ]


def read_tasks(path: str | Path, *, with_sharing: bool = False) -> list[TraceTask]:
    """Read a list of tasks. With `with_sharing`, also read each task's namespace, band and measured use."""
    with _naming(path):
        rows = read_table(path, _TASKS | _SHARING if with_sharing else _TASKS)
        tasks = _tasks(rows, [])
    if not with_sharing:
        return tasks
    return [
        task._replace(production=values["priority"], namespace=values["namespace"], use=_use(values, task.resources))
        for task, (_, values) in zip(tasks, rows, strict=True)
    ]


def read_timed_tasks(path: str | Path) -> list[TimedTask]:
    """Read a list of tasks with the times at which they arrive and leave."""
    with _naming(path):
        rows = read_table(path, _TASKS | _TIMES)
        if not rows:
            raise invalid("there are no tasks below the header")
        backwards = [
            Problem(f"the task leaves before it arrives at {values['arrives_s']:,} s", line, "leaves_s")
            for line, values in rows
            if values["leaves_s"] < values["arrives_s"]
        ]
        tasks = _tasks(rows, backwards)
    return [TimedTask(task, *map(values.__getitem__, _TIMES)) for task, (_, values) in zip(tasks, rows, strict=True)]


def _tasks(rows: list[Row], problems: list[Problem]) -> list[TraceTask]:
    """Build the tasks, or raise InvalidInputError with these problems and any others that the rows have."""
    _refuse_total(rows, "name")
    tasks = []
    for line, values in rows:
        # Either GPU column may be missing, which reads as -1. A count alone means whole devices, and a share alone is a
        # share of one device.
        devices, share = values["num_gpu"], values["gpu_milli"]
        if devices < 0:
            devices = int(share > 0)
        if share < 0:
            share = WHOLE_GPU_MILLI
        if devices and (not share or (devices > 1 and share < WHOLE_GPU_MILLI)):
            message = f"a task takes part of one device or whole devices, not {share}/1000 of {devices}"
            problems.append(Problem(message, line, "gpu_milli"))
        models = tuple(sorted({each.strip() for each in values["gpu_spec"].split("|")} - {""}))
        resources = Resources(
            values["cpu_milli"], values["memory_mib"] * MIB, gpu_milli=devices * share, gpu_models=models
        )
        tasks.append(TraceTask(values["name"], resources))
    if problems:
        raise InvalidInputError(problems)
    return tasks


def _use(values: dict[str, Any], asked: Resources) -> CpuMemory | None:
    """Return the task's measured use, if the row has any. A missing amount is taken to be the request."""
    cpu_milli, memory_bytes = values["cpu_used_milli"], values["memory_used_mib"] * MIB
    if cpu_milli < 0 and memory_bytes < 0:
        return None
    return CpuMemory(
        asked.cpu_milli if cpu_milli < 0 else cpu_milli, asked.memory_bytes if memory_bytes < 0 else memory_bytes
    )
