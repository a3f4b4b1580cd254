"""Another caller, in a process of its own, that keeps asking for the status of a small job."""

import contextlib
import gc
import http.client
import multiprocessing
import ssl
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

from benchmarks import rig

PROBE_NAMESPACE = "prober"

_PATH = f"/v1/jobs/{PROBE_NAMESPACE}/probe/summary"
_PAUSE_S = 0.015


@contextlib.contextmanager
def prober(master: rig.Master) -> Iterator[Callable[[], float]]:
    """Yield a function that returns the prober's longest wait, in seconds, since the function was last called."""
    master.client.create_namespace(PROBE_NAMESPACE, {"grants": ["process"]})
    master.client.submit({"name": "probe", "namespace": PROBE_NAMESPACE, "command": "x", "replicas": 0})
    token = master.client.create_token("prober", "viewer", namespaces=[PROBE_NAMESPACE]).token
    context, settings = multiprocessing.get_context("spawn"), master.settings
    ours, theirs = context.Pipe()
    process = context.Process(target=_probe, args=(theirs, settings.url, settings.ca_file, token), daemon=True)
    process.start()
    theirs.close()

    def longest_wait_s() -> float:
        try:
            ours.send(None)
            return float(ours.recv())
        except (EOFError, OSError):
            raise rig.RigError("the master failed a request of the prober") from None

    try:
        longest_wait_s()
        yield longest_wait_s
    finally:
        process.terminate()
        process.join()
        ours.close()


def _probe(pipe: Connection, url: str, ca_file: str, token: str) -> None:
    """Use the standard library's client, which takes far less of the cores than httpx does."""
    gc.freeze()
    connection = http.client.HTTPSConnection(urlsplit(url).netloc, context=ssl.create_default_context(cafile=ca_file))

    def ask() -> int:
        connection.request("GET", _PATH, headers={"Authorization": f"Bearer {token}"})
        (reply := connection.getresponse()).read()
        return reply.status

    longest_s = 0.0
    while True:
        began_s = time.monotonic()
        while (status := ask()) == 429:  # a caller that is turned away is still waiting
            time.sleep(_PAUSE_S)
        if status != 200:
            raise rig.RigError(f"the prober got status {status}")
        longest_s = max(longest_s, time.monotonic() - began_s)
        if pipe.poll(_PAUSE_S):
            pipe.recv()
            pipe.send(longest_s)
            longest_s = 0.0
