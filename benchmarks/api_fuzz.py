"""Runs schemathesis against a real master, and fails on any server error.

The master calls whatever a webhook names, so all of this runs in a network namespace that has only loopback.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks import fake_cell, rig
from benchmarks.api_fuzz_hooks import HOSTS, JOBS, MACHINES, OWN_TOKENS, TALLY_VARIABLE
from packhorse.client import Client, PackhorseError

_RESTOCK_EVERY_S = 2.0
# A whole job has some two thousand boundary cases, and the hooks keep only a few fields of each.
_SETTINGS = """
[[operations]]
include-name = ["POST /v1/jobs", "POST /v1/plan", "POST /v1/what-if", "POST /v1/vms", "POST /v1/leases"]
phases.coverage.enabled = false
"""


def _isolate() -> None:
    """Start this program again inside a new network namespace, unless it is already in one."""
    if not os.environ.get("PACKHORSE_FUZZ_ISOLATED"):
        unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
        command = [*unshare, sys.executable, "-m", "benchmarks.api_fuzz", *sys.argv[1:]]
        os.execvpe("unshare", command, os.environ | {"PACKHORSE_FUZZ_ISOLATED": "1"})
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise rig.RigError("this network namespace has interfaces other than loopback")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _stock(cell: Client) -> None:
    """Restore what the fuzzer has stopped, drained or removed, so that later requests still find objects."""
    chores: tuple[Callable[[], object], ...] = (
        lambda: cell.create_namespace("team", {"grants": "process"}),
        lambda: cell.change_namespace("default", {"grants": ["process", "slots"]}, replace=True),
        lambda: cell.set_secret("password", b"hush"),
        lambda: cell.drain(*MACHINES, undo=True),
        lambda: cell.cordon(*MACHINES, undo=True),
        lambda: cell.register_hosts({"name": HOSTS, "count": 2, "cpu": 32, "memory": "128Gi"}),
        lambda: cell.place_vms({"name": "guest", "replicas": 2, "resources": {"cpu": 1, "memory": "1Gi"}}),
        lambda: cell.lease({"name": "resize", "resources": {"cpu": 0.1, "memory": "64Mi"}, "ttl": "10s"}),
        *(partial(cell.submit, job) for job in JOBS),
    )
    for chore in chores:
        with contextlib.suppress(PackhorseError):
            chore()


@contextlib.contextmanager
def _kept_stocked(cell: Client) -> Iterator[None]:
    def restock() -> None:
        while not done.wait(_RESTOCK_EVERY_S):
            _stock(cell)

    _stock(cell)
    done, thread = threading.Event(), threading.Thread(target=restock)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def fuzz(program: str, seed: int, examples: int, more: Sequence[str]) -> bool:
    with rig.scratch() as home, rig.master(home, "--rate-limit", "1000000") as master, contextlib.ExitStack() as stack:
        stack.enter_context(fake_cell.fleet(master, 2 * len(MACHINES)))
        url, ca_file, began_s = master.settings.url, str(master.settings.ca_file), time.monotonic()
        fuzzer, stocker = (
            master.client.create_token(name, "administrator", namespaces=None).token for name in OWN_TOKENS
        )
        cell = stack.enter_context(Client(url, stocker, ca_file))
        epoch, tally = cell.cell().epoch, home / "tally"
        command = [
            *(program, "run", f"{url}/v1/openapi.json", "--header", f"Authorization: Bearer {fuzzer}"),
            *("--tls-verify", ca_file, "--checks", "not_a_server_error", "--continue-on-failure", "--no-shrink"),
            *("--seed", str(seed), "--max-examples", str(examples), "--generation-database", "none"),
            *("--suppress-health-check", "all", "--warnings", "off", "--request-timeout", "60", *more),
        ]
        hooks = {"SCHEMATHESIS_HOOKS": "benchmarks.api_fuzz_hooks", "PYTHONPATH": str(Path(__file__).parents[1])}
        (home / "schemathesis.toml").write_text(_SETTINGS)
        with _kept_stocked(cell):
            status = subprocess.run(command, cwd=home, env=os.environ | hooks | {TALLY_VARIABLE: str(tally)}).returncode
        reloads, log = cell.cell().epoch - epoch, (home / "master.log").read_text()
        _report(tally, time.monotonic() - began_s, reloads, log)
        print(f"The master ended with {rig.rss_mib([master.process]):,.0f} MiB")
        return not (status or reloads or "Traceback" in log)


def _report(tally: Path, took_s: float, reloads: int, log: str) -> None:
    if "Traceback" in log:
        print(f"The master's log:\n{log}")
    replies = [line.split(" ", 1) for line in tally.read_text().splitlines()]
    operations, served = {each for _, each in replies}, {each for status, each in replies if status.startswith("2")}
    statuses = sorted(Counter(status for status, _ in replies).items())
    rig.print_table(("Status", "Replies"), ((status, f"{count:,}") for status, count in statuses))
    print(f"{len(replies):,} requests to {len(operations)} operations in {took_s:.0f} s; {reloads} reloads")
    print(f"Never answered with a success: {', '.join(sorted(operations - served)) or 'none'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are passed to `schemathesis run`.")
    parser.add_argument("--schemathesis", default="schemathesis", metavar="PROGRAM")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--examples", type=int, default=50, help="for each operation, besides its boundary cases")
    arguments, more = parser.parse_known_args()
    if (program := shutil.which(arguments.schemathesis)) is None:
        parser.error("install schemathesis 4 in an environment of its own, and name it with --schemathesis")
    _isolate()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the master is stopped too
    sys.exit(not fuzz(str(Path(program).absolute()), arguments.seed, arguments.examples, more))


if __name__ == "__main__":
    main()
