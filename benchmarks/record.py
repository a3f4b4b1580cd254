"""Times queries on a record of ten million decisions, and measures how much so long a record slows placement."""

import argparse
import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from sqlalchemy import Engine, Table

from benchmarks import rig
from benchmarks.fake_cell import FakeCell, fleet
from benchmarks.kube import whole_master
from packhorse.client import Client
from packhorse.master.core.databases import opened
from packhorse.store import schema
from packhorse.store.database import transaction
from packhorse.store.loading import read_counters
from packhorse.store.occupancy import ASSIGNMENTS_IN_A_SEGMENT
from packhorse.store.writing import as_json
from tests.rigs.postgres import Postgres
from tests.rigs.real import free_port

_HOUR_S, _NAMES, _ROUNDS, _QUESTIONS = 3600, 16, 3, 200


def lengthen(engine: Engine, decisions: int) -> int:
    """Copy the record into as many past hours as it takes to reach the wanted size, and return the hours."""
    with transaction(engine) as connection:
        counters = read_counters(connection)
    assert counters
    made, stays, hours = counters.decision, counters.assignment, -(-decisions // counters.decision) - 1

    def repeat(table: Table, copy: int, first_rows: str) -> str:
        shifted = dict.fromkeys(("seq", "opened_by", "released_by"), copy * made) | {"assignment": copy * stays}
        shifted |= dict.fromkeys(("at", "opened", "released", "closed"), (copy - hours - 1) * _HOUR_S)
        values = {name: f'"{name}" + {by}' for name, by in shifted.items()} | {"job": f"job || '-{copy % _NAMES}'"}
        values["segment"] = f"({values['assignment']}) / {ASSIGNMENTS_IN_A_SEGMENT}"
        columns = ", ".join(values.get(each.name, f'"{each.name}"') for each in table.columns)
        return f"INSERT INTO {table.name} SELECT {columns} FROM {table.name} WHERE {first_rows}"

    with transaction(engine, slow=True) as connection:
        connection.exec_driver_sql("PRAGMA cache_size=-2000000" if engine.name == "sqlite" else "SELECT 1")
        for copy in range(1, hours + 1):
            connection.exec_driver_sql(repeat(schema.decisions, copy, f"seq <= {made}"))
            connection.exec_driver_sql(repeat(schema.occupancy, copy, f"assignment <= {stays}"))
        counters.decision, counters.assignment = made * (hours + 1), stays * (hours + 1)
        connection.execute(schema.cell.update().values(counters=as_json(counters)))
        if engine.name == "postgresql":
            connection.exec_driver_sql("ANALYZE")  # as its daemon would have, over those hours
    return hours


def questions(client: Client) -> dict[str, Callable[[], Iterator[object]]]:
    rng, record, machines = random.Random(0), client.history, [each.name for each in client.machines()]
    first_used = next(record.occupancy()).machine  # some machines are never given a task
    stays = [(each.job, each.task, each.opened.timestamp()) for each in record.occupancy(machine=first_used)]

    def one_task() -> Iterator[object]:
        return record.decisions(rng.choice(stays)[0], rng.randrange(100))

    def occupancy(seconds: float) -> Iterator[object]:
        start = rng.choice(stays)[2]
        return record.occupancy(machine=rng.choice(machines), start=start, end=start + seconds)

    return {
        "One task's decisions": one_task,
        "A machine at one moment": lambda: occupancy(0),
        "A machine over a day": lambda: occupancy(24 * _HOUR_S),
        "A machine over all time": lambda: record.occupancy(machine=rng.choice(machines)),
    }


def timed(name: str, question: Callable[[], Iterator[object]], times: int) -> tuple[str, ...]:
    rows, spent_ms = [], []
    for _ in range(times):
        began_s = time.perf_counter()
        rows.append(sum(1 for _ in question()))
        spent_ms.append(1000 * (time.perf_counter() - began_s))
    return name, *map(rig.figure, (statistics.mean(rows), statistics.median(spent_ms), max(spent_ms)))


def placing_us(master: rig.Master, machines: int, tasks: int) -> float:
    rig.wait_for(lambda: master.gauges()["links"] == machines, "the agents", timeout_s=300, pause_s=1)
    runs = (whole_master(FakeCell(master), "spread", machines, tasks)[0] for _ in range(_ROUNDS))
    return statistics.median(runs) / tasks * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decisions", type=int, default=10_000_000)
    parser.add_argument("--machines", type=int, default=5000)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--postgres", action="store_true", help="start PostgreSQL and use it instead of SQLite")
    asked = parser.parse_args()
    with contextlib.ExitStack() as stack:
        home, options = stack.enter_context(rig.scratch()), ["--listen", f"127.0.0.1:{free_port()}"]
        database: Path | str = home / "master/cell.db"
        if asked.postgres:
            server = Postgres("shared_buffers=2GB", "max_wal_size=16GB")
            options += ["--database", database := stack.enter_context(server).new_database()]
        with rig.master(home, *options) as master:
            stack.enter_context(fleet(master, asked.machines))
            before_us = placing_us(master, asked.machines, asked.tasks)
        with opened(database, exclusively=True) as engine:
            hours = lengthen(engine, asked.decisions)
        with rig.master(home, *options) as master:
            after_us = placing_us(master, asked.machines, asked.tasks)
            rows = [timed(*each, _QUESTIONS) for each in questions(master.client).items()]
            rows.append(timed("Metering over all time", master.client.history.metering, 1))
    print(f"{rig.hardware()}\n{hours} hours. Placing took {before_us:.0f} µs a task before, and {after_us:.0f} after.")
    rig.print_table(("Question", "Rows", "Median, ms", "Longest, ms"), rows)


if __name__ == "__main__":
    main()
