"""Splits a job's usage samples into requests.

The master skips an interval that already has data, so all samples of one interval must go in the same request.
"""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from packhorse.client._errors import InvalidJobError
from packhorse.formats.schema.problems import Problem
from packhorse.model.instants import format_instant
from packhorse.model.job import JobKey
from packhorse.model.usage import INTERVAL_S, MAX_SAMPLES, Sample
from packhorse.wire.api import Seeded

_SAMPLES_PER_REQUEST = MAX_SAMPLES // 4  # below the limit, because a request blocks the master while it is applied


def split_into_requests(job: JobKey, samples: Iterable[Sample]) -> list[list[Sample]]:
    """Group samples into requests, or raise InvalidJobError.

    A sample that covers several intervals is split into one sample for each interval.
    """
    by_interval = defaultdict[int, list[Sample]](list)
    for sample in _checked(job, samples):
        if len(intervals := sample.intervals) == 1:
            by_interval[intervals[0]].append(sample)
            continue
        for interval in intervals:
            seconds = sample.seconds / len(intervals)
            by_interval[interval].append(
                Sample((interval + 1) * INTERVAL_S, seconds, sample.cpu_milli, sample.memory_bytes)
            )
    requests: list[list[Sample]] = [[]]
    for interval, group in sorted(by_interval.items()):
        if len(group) > MAX_SAMPLES:
            message = (
                f"{job} has {len(group):,} samples in the 5 minutes from {format_instant(interval * INTERVAL_S)}, "
                f"and the most is {MAX_SAMPLES:,}; take fewer of its tasks, or longer samples"
            )
            raise InvalidJobError([Problem(message)])
        if requests[-1] and len(requests[-1]) + len(group) > _SAMPLES_PER_REQUEST:
            requests.append([])
        requests[-1] += group
    return requests


def sum_replies(replies: list[Seeded]) -> Seeded:
    """Return the last reply, with its counts replaced by the totals over all replies."""
    counts = {name: sum(getattr(each, name) for each in replies) for name in ("added", "known", "out_of_range")}
    return msgspec.structs.replace(replies[-1], **counts)


def _checked(job: JobKey, samples: Iterable[Sample]) -> list[Sample]:
    """Validate samples by decoding them exactly as the master will."""
    try:
        return msgspec.json.decode(msgspec.json.encode(list(samples)), type=list[Sample])
    except (msgspec.ValidationError, TypeError) as error:
        message = f"a sample of {job} is not (at, seconds, cpu_milli, memory_bytes): {error}"
        raise InvalidJobError([Problem(message)]) from None
