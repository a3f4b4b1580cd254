"""Measures the latency of taking a durable lease, at a steady rate on a large cell.

Requests are sent on a fixed schedule, whether or not earlier ones have finished. Each is timed from when it was due.
"""

import argparse
import asyncio
import contextlib
import json
import random
import ssl
import time
from collections import deque
from collections.abc import Iterator
from urllib.parse import urlsplit

import numpy as np
import uvloop

from benchmarks import rig
from benchmarks.fake_cell import fleet

_FUNCTIONS, _CONNECTIONS, _WARM_UP_S = 200, 64, 5


def _function(number: int, ttl_s: float) -> bytes:
    resources = {"cpu": (0.25, 0.5, 1)[number % 3], "memory": ("256Mi", "1Gi")[number % 2], "network": "50Mbit"}
    return json.dumps({"name": f"f{number}", "resources": resources, "ttl": f"{ttl_s}s"}).encode()


class _Caller:
    """A minimal HTTP/1.1 client over TLS. A client library would take most of the core that the fake agents need."""

    def __init__(self, master: rig.Master) -> None:
        self._settings = master.settings
        self._idle = asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]]()

    async def connect(self) -> None:
        url, trust = urlsplit(self._settings.url), ssl.create_default_context(cafile=self._settings.ca_file)
        for _ in range(_CONNECTIONS):
            self._idle.put_nowait(await asyncio.open_connection(url.hostname, url.port, ssl=trust))

    async def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        reader, writer = connection = await self._idle.get()
        head = f"{method} {path} HTTP/1.1\r\nHost: cell\r\nAuthorization: Bearer {self._settings.token}\r\n"
        writer.write(f"{head}Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body)
        headers = (await reader.readuntil(b"\r\n\r\n")).lower()
        answer = await reader.readexactly(int(headers.partition(b"content-length:")[2].partition(b"\r")[0] or 0))
        self._idle.put_nowait(connection)
        if not headers.startswith(b"http/1.1 20"):
            raise rig.RigError(f"{method} {path}: {answer[:200]!r}")
        return answer


async def _load(master: rig.Master, asked: argparse.Namespace, *, releasing: bool) -> list[float]:
    caller, chance, clock = _Caller(master), random.Random(1), time.perf_counter
    await caller.connect()
    bodies = [_function(number, 300 if releasing else asked.hold) for number in range(_FUNCTIONS)]
    held, took_s = deque[str](), list[float]()

    async def lease(due_s: float, counts: bool) -> None:
        slot = json.loads(await caller.call("POST", "/v1/leases", chance.choice(bodies)))
        if counts:
            took_s.append(clock() - due_s)
        held.append(f"/v1/leases/{slot['namespace']}/{slot['function']}/{slot['id']}")
        if releasing and len(held) > asked.hold * asked.rate:
            await caller.call("DELETE", held.popleft())

    start_s, uncounted = clock(), (_WARM_UP_S + asked.hold) * asked.rate
    async with asyncio.TaskGroup() as calls:
        for number in range(int(uncounted + asked.seconds * asked.rate)):
            await asyncio.sleep((due_s := start_s + number / asked.rate) - clock())
            calls.create_task(lease(min(due_s, clock()), number >= uncounted))
    return took_s


def _measure(master: rig.Master, asked: argparse.Namespace) -> Iterator[tuple[str, ...]]:
    for ending in (asked.ending or ["expire", "release"]) * asked.runs:
        cpu_s, began_s = rig.cpu_s(master.processes), time.monotonic()
        took_ms = 1000 * np.array(uvloop.run(_load(master, asked, releasing=ending == "release")))
        cores = (rig.cpu_s(master.processes) - cpu_s) / (time.monotonic() - began_s)
        figures = (*np.percentile(took_ms, (50, 90, 99, 100)), 100 * (took_ms < 20).mean(), cores)
        yield ending, f"{len(took_ms):,}", *map(rig.figure, figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machines", type=int, default=10_000)
    parser.add_argument("--rate", type=int, default=500, help="leases a second")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--hold", type=float, default=10, help="seconds until a slot ends")
    parser.add_argument("--ending", choices=("expire", "release"), action="append", help="how slots end; default both")
    parser.add_argument("--runs", type=int, default=1, help="how many times to measure, on the same cell")
    parser.add_argument("--hosts", action="store_true", help="registered hosts, in place of fake agents")
    asked = parser.parse_args()
    print(rig.hardware())
    with rig.scratch() as home, contextlib.ExitStack() as stack:
        master = stack.enter_context(rig.master(home, "--rate-limit", str(10 * asked.rate)))
        if asked.hosts:
            master.client.register_hosts({"name": "h", "count": asked.machines, "cpu": 32, "memory": "128Gi"})
        else:
            stack.enter_context(fleet(master, asked.machines, prefix="m"))
        heading = "slots", "leases", "median ms", "p90", "p99", "longest", "% under 20 ms", "master's cores"
        rig.print_table(heading, _measure(master, asked))


if __name__ == "__main__":
    main()
