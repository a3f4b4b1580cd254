"""Reads and writes snapshots of a cell, and detects a snapshot's format from its content.

The file that `packhorse snapshot` saves has a line that names the format, then a capture in deflated MessagePack.
"""

import codecs
import gzip
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from io import BufferedIOBase, BufferedReader
from itertools import chain
from pathlib import Path
from typing import NamedTuple, cast

import msgspec

from packhorse.formats.foreign.kubernetes.cluster.capture import read_cluster
from packhorse.formats.foreign.kubernetes.cluster.listing import COMMAND, Progress
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.formats.schema.text import STANDARD_INPUT
from packhorse.model.capture import Capture
from packhorse.model.quantities import GIB, MIB, format_size

FORMAT = 1  # Raise this only if an older release would misread the file. A new field just needs a default.
MOST_JSON_BYTES = 4 * GIB  # as UTF-8

_HEADING = re.compile(rb"packhorse snapshot ([0-9]{1,9})\n")
_YAML = re.compile(r"^(apiVersion|items|kind):", re.MULTILINE)
_MOST_BYTES = 2 * GIB
_CHUNK_BYTES = 8 * MIB


class Loaded(NamedTuple):
    """A snapshot that has been read from a file."""

    capture: Capture
    notes: list[str]  # what was left out or assumed
    is_kubernetes: bool = False


def write_snapshot(capture: Capture) -> bytes:
    return b"packhorse snapshot %d\n" % FORMAT + zlib.compress(msgspec.msgpack.encode(capture))


def read_snapshot(path: str | Path) -> Capture:
    return load_snapshot(path).capture


def load_snapshot(path: str | Path, progress: Progress = lambda stage, done, total: None) -> Loaded:
    """Read a Packhorse snapshot, or kubectl's list of nodes and pods. Either may be gzipped."""
    try:
        try:
            is_piped = str(path) == STANDARD_INPUT
            with cast(BufferedReader, sys.stdin.buffer) if is_piped else Path(path).open("rb") as file:
                return _load(_chunks(file, 0 if is_piped else Path(path).stat().st_size, progress), progress)
        except (zlib.error, EOFError, gzip.BadGzipFile, msgspec.DecodeError) as error:
            raise invalid(f"the snapshot is damaged ({error}); copy it again, or save another") from None
        except OSError as error:
            raise invalid(f"cannot read it: {error.strerror}") from None
    except InvalidInputError as error:
        raise error.in_file(str(path)) from None


def _chunks(file: BufferedReader, size_bytes: int, progress: Progress) -> Iterator[bytes]:
    source: BufferedIOBase = file
    if file.peek(1).startswith(b"\x1f"):
        source, size_bytes = gzip.GzipFile(fileobj=file), 0
    for number, chunk in enumerate(iter(partial(source.read, _CHUNK_BYTES), b"")):
        if number:
            progress("reading (MiB)", number * _CHUNK_BYTES // MIB, size_bytes // MIB)
        yield chunk


def _load(chunks: Iterator[bytes], progress: Progress) -> Loaded:
    first = next(chunks, b"")
    if heading := _HEADING.match(first):
        return Loaded(
            _decode_capture(int(heading[1]), _joined(chain([first[heading.end() :]], chunks), _MOST_BYTES)), []
        )
    encoding = json.detect_encoding(first)
    opening = first[:4096].decode(encoding, errors="replace").lstrip()
    if opening.startswith("{"):
        text = _joined(_as_utf8(first, chunks, encoding), MOST_JSON_BYTES)
        return Loaded(*read_cluster(text, progress), is_kubernetes=True)
    if _YAML.search(opening):
        raise invalid(f"this is YAML, and a cluster is read from JSON; save it with `{COMMAND}`")
    raise invalid(f"this is not a snapshot; save one with `packhorse snapshot FILE`, or `{COMMAND}`")


def _as_utf8(first: bytes, rest: Iterator[bytes], encoding: str) -> Iterable[bytes]:
    if encoding.startswith("utf-8"):
        return chain([first.removeprefix(codecs.BOM_UTF8)], rest)
    return (each.encode() for each in codecs.iterdecode(chain([first], rest), encoding, errors="replace"))


def _joined(chunks: Iterable[bytes], most_bytes: int) -> bytearray:
    whole = bytearray()
    for chunk in chunks:
        whole += chunk
        if len(whole) > most_bytes:
            raise invalid(f"the file is over the limit of {format_size(most_bytes)}; `jq -c .` makes JSON smaller")
    return whole


def _decode_capture(number: int, deflated: bytearray) -> Capture:
    if number > FORMAT:
        raise invalid(f"it is of format {number}, and this release reads up to {FORMAT}; upgrade Packhorse")
    inflater = zlib.decompressobj()
    packed = inflater.decompress(deflated, _MOST_BYTES)
    if not inflater.eof:  # the checksum at the end has not been verified
        raise zlib.error("it is cut short, or holds over 2Gi")
    return msgspec.msgpack.decode(packed, type=Capture)
