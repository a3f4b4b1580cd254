"""Reads one job's past use from a Prometheus server, with range queries."""

import math
import re
import ssl
import time
from collections.abc import Callable
from typing import Literal

import httpx
import msgspec
from msgspec import Struct

from packhorse.client import PackhorseError, Sample
from packhorse.formats.schema.problems import invalid
from packhorse.formats.usage.csv_samples import MOST_BYTES, MOST_CORES
from packhorse.model.instants import format_instant
from packhorse.model.quantities import format_duration
from packhorse.model.usage import INTERVAL_S

MOST_SAMPLES = 5_000_000
_POINTS_A_QUERY = 1440  # Prometheus allows 11,000, but also bounds the raw samples that one query may load
_TIMEOUT_S = 130.0  # a little more than the server's own default timeout

_Labels = tuple[tuple[str, str], ...]


class QueryError(PackhorseError):
    """Prometheus could not be reached, or did not return usable data."""


class _Series(Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _Matrix(Struct):
    result: list[_Series]


class _Reply(Struct):
    status: Literal["success", "error"]
    data: _Matrix | None = None
    error: str = ""
    kind: str = msgspec.field(default="", name="errorType")
    warnings: list[str] = []


class Prometheus:
    """A connection to a Prometheus server."""

    def __init__(self, url: str, token: str | None = None, ca_file: str | None = None) -> None:
        """Validate the arguments, or raise InvalidInputError. A user and password in `url` appear in no message."""
        address = _address(url)
        if token and address.userinfo:
            raise invalid("give either a token or a user in the URL, not both")
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise invalid("the token's file must hold the token alone, on one line")
        try:
            context = ssl.create_default_context(cafile=ca_file)
        except OSError as error:
            raise invalid(f"cannot use {ca_file} as a CA file in PEM: {error.strerror}") from None
        # Accept the address of the server's web page or of its API, since users often paste those.
        path = re.sub(r"(/graph|/query|/api/v1(/query(_range)?)?)?/*$", "", address.path, count=1)
        self._url = str(address.copy_with(userinfo=b"", path=path, query=None, fragment=None))
        self._http = httpx.Client(
            auth=(address.username, address.password) if address.userinfo else None,
            headers={"Authorization": f"Bearer {token}"} if token else None,
            verify=context,
            timeout=httpx.Timeout(_TIMEOUT_S, connect=10),
            trust_env=False,
        )
        self.warnings: dict[str, None] = {}  # an ordered set of the server's warnings, as for a partial result

    def close(self) -> None:
        self._http.close()

    def samples(
        self, cpu_query: str, memory_query: str, span_s: float, step_s: int, on_progress: Callable[[int, int], None]
    ) -> list[Sample]:
        """Return the samples of the last `span_s` seconds.

        Each series is one task. A sample is returned only for the times at which both queries have a value for the
        task.
        """
        # Leave out the current interval. The master never adds to an interval that has data, so it must be complete.
        end = int(time.time()) // INTERVAL_S * INTERVAL_S // step_s * step_s
        times = range(end - (max(int(span_s // step_s), 1) - 1) * step_s, end + 1, step_s)
        samples = list[Sample]()
        seen = dict[str, _Labels]()  # for each query that returned data, the labels of one series
        for first in range(0, len(times), _POINTS_A_QUERY):
            on_progress(first, len(times))
            part = times[first : first + _POINTS_A_QUERY]
            cpu = self._values("CPU", cpu_query, part, MOST_CORES)
            memory = self._values("memory", memory_query, part, MOST_BYTES)
            seen |= {name: next(iter(found))[0] for name, found in (("CPU", cpu), ("memory", memory)) if found}
            samples += (
                Sample(point[1], step_s, round(cores * 1000), round(memory[point]))
                for point, cores in cpu.items()
                if point in memory
            )
            if len(samples) > MOST_SAMPLES:
                raise QueryError(f"that is over {MOST_SAMPLES:,} samples; select fewer tasks, or give a longer --step")
        for name, query in (("CPU", cpu_query), ("memory", memory_query)):
            if name not in seen:
                raise QueryError(
                    f"{self._url} has nothing from the last {format_duration(span_s)} for the {name} query, {query}\n"
                    "Check the labels, and that --step spans two scrapes or more."
                )
        if not samples:
            raise QueryError(
                f"the two queries have no task and time in common: CPU has {_label_text(seen['CPU'])}, and memory has "
                f"{_label_text(seen['memory'])}; sum both by the same labels"
            )
        return samples

    def _values(self, name: str, query: str, times: range, most: int) -> dict[tuple[_Labels, float], float]:
        found = {}
        for series in self._query_range(name, query, times):
            labels = tuple(sorted(each for each in series.metric.items() if each[0] != "__name__"))
            for at, text in series.values:
                if math.isnan(value := float(text)):
                    continue
                if not 0 <= value < most:
                    raise QueryError(
                        f"the {name} query gives {text} for {_label_text(labels)} at {format_instant(at)}; "
                        + "it must give "
                        + ("one task's cores, as rate() of a counter of seconds does" if name == "CPU" else "bytes")
                    )
                found[labels, at] = value
        return found

    def _query_range(self, name: str, query: str, times: range) -> list[_Series]:
        parameters: dict[str, str | int] = {"query": query, "start": times[0], "end": times[-1], "step": times.step}
        try:
            answer = self._http.get(self._url + "/api/v1/query_range", params=parameters)
        except httpx.HTTPError as error:
            advice = "give its CA with --ca-file" if "CERTIFICATE_VERIFY" in str(error) else "check the URL"
            reason = str(error) or type(error).__name__
            raise QueryError(f"no answer from {self._url} ({reason}); {advice}") from None
        if answer.status_code in (401, 403):
            raise QueryError(
                f"{self._url} refused access ({answer.status_code}); give a --token-file, or USER:PASSWORD@ in the URL"
            )
        try:
            reply = msgspec.json.decode(answer.content, type=_Reply)
        except (msgspec.DecodeError, UnicodeError):
            moved = f", and points to {answer.headers['location'][:200]}" if answer.has_redirect_location else ""
            raise QueryError(
                f"{self._url} does not answer like Prometheus (it says {answer.status_code}{moved}); "
                "give the URL that /api/v1 is under"
            ) from None
        if reply.kind == "bad_data":
            raise invalid(f"Prometheus refused the {name} query, {query}\n{reply.error[:500]}")
        if reply.status == "error" or reply.data is None:
            raise QueryError(f"Prometheus could not run the {name} query, {query}\n{reply.error[:500]}")
        self.warnings |= dict.fromkeys(reply.warnings)
        return reply.data.result


def _address(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url.strip())
        if address.scheme in ("http", "https") and address.host and (address.port or 0) < 2**16:
            return address
    except httpx.InvalidURL:
        pass
    raise invalid("that is not the URL of a Prometheus server; write one such as http://HOST:9090")


def _label_text(labels: _Labels) -> str:
    return "{" + ", ".join(f'{name}="{value}"' for name, value in labels)[:300] + "}"
