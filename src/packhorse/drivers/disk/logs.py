"""Locates and reads the log of each part of a task."""

import contextlib
from pathlib import Path

from packhorse.drivers.keeper import LOG_PREFIX, Log, segment_offsets
from packhorse.model.parts import MAIN


def part_directory(assignment: Path, part: str) -> Path:
    return assignment if part == MAIN else assignment / f"part-{part}"


def remark(directory: Path, text: str) -> None:
    """Append a line from the agent to a log that no process is writing to."""
    with contextlib.suppress(OSError), contextlib.closing(Log(str(directory))) as log:
        log.write(f"packhorse: {text}\n".encode())


def read_log(directory: Path, offset: int, limit: int) -> tuple[int, bytes]:
    """Return the offset at which the data starts, and up to `limit` bytes. A negative `offset` counts from the end.

    The data starts later than requested if rotation has deleted the requested range.
    """
    while True:
        try:
            return _read(directory, offset, limit)
        except FileNotFoundError:
            if not directory.is_dir():
                raise
            # A segment was rotated away between the listing and the read.


def _read(directory: Path, offset: int, limit: int) -> tuple[int, bytes]:
    starts = segment_offsets(str(directory))
    if not starts:
        return 0, b""
    end = starts[-1] + (directory / f"{LOG_PREFIX}{starts[-1]}").stat().st_size
    offset = min(max(end + offset if offset < 0 else offset, starts[0]), end)
    start = max(each for each in starts if each <= offset)
    with (directory / f"{LOG_PREFIX}{start}").open("rb") as segment:
        segment.seek(offset - start)
        return offset, segment.read(limit)
