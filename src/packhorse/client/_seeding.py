"""Cuts a job's samples into requests. The master skips an interval that has data, so none may be split."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from packhorse.client._errors import InvalidJobError
from packhorse.formats.schema.problems import Problem
from packhorse.model.instants import format_instant
from packhorse.model.job import JobKey
from packhorse.model.usage import INTERVAL_S, MAX_SAMPLES, Sample
from packhorse.wire.api import Seeded

_USUAL = MAX_SAMPLES // 4  # the master does nothing else while it takes a request in


def in_requests(job: JobKey, samples: Iterable[Sample]) -> list[list[Sample]]:
    """A sample that covers several intervals becomes one for each. Raises InvalidJobError."""
    by_interval = defaultdict[int, list[Sample]](list)
    for sample in _checked(job, samples):
        if len(intervals := sample.intervals) == 1:
            by_interval[intervals[0]].append(sample)
            continue
        for each in intervals:
            seconds = sample.seconds / len(intervals)
            by_interval[each].append(Sample((each + 1) * INTERVAL_S, seconds, sample.cpu_milli, sample.memory_bytes))
    requests: list[list[Sample]] = [[]]
    for interval, together in sorted(by_interval.items()):
        if len(together) > MAX_SAMPLES:
            message = (
                f"{job} has {len(together):,} samples in the 5 minutes from {format_instant(interval * INTERVAL_S)}, "
                f"and the most is {MAX_SAMPLES:,}; take fewer of its tasks, or longer samples"
            )
            raise InvalidJobError([Problem(message)])
        if requests[-1] and len(requests[-1]) + len(together) > _USUAL:
            requests.append([])
        requests[-1] += together
    return requests


def summed(replies: list[Seeded]) -> Seeded:
    counts = {name: sum(getattr(each, name) for each in replies) for name in ("added", "known", "out_of_range")}
    return msgspec.structs.replace(replies[-1], **counts)


def _checked(job: JobKey, samples: Iterable[Sample]) -> list[Sample]:
    """By the very rules that the master decodes them with."""
    try:
        return msgspec.json.decode(msgspec.json.encode(list(samples)), type=list[Sample])
    except (msgspec.ValidationError, TypeError) as error:
        message = f"a sample of {job} is not (at, seconds, cpu_milli, memory_bytes): {error}"
        raise InvalidJobError([Problem(message)]) from None
