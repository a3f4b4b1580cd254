import gzip
import io
import lzma
import stat
import tarfile
import zipfile

import pytest

from packhorse.drivers.disk.unpack import BadArchiveError, is_archive, unpack

FILE, LINK, HARD, DEVICE = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.CHRTYPE


def unpacked(tmp_path, *entries, most_bytes=1000):
    with tarfile.open(tmp_path / "archive", "w:xz") as archive:
        for name, kind, content in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.linkname = kind, 0o6777, "" if kind == FILE else content
            entry.size = len(content) if kind == FILE else 0
            archive.addfile(entry, io.BytesIO(content.encode()))
    (into := tmp_path / "into").mkdir()
    unpack(tmp_path / "archive", into, most_bytes)
    return into


def test_files_and_links_arrive_with_plain_permissions(tmp_path):
    into = unpacked(tmp_path, ("./a/b", FILE, "x"), ("c", LINK, "a/b"), ("d", HARD, "a/b"))
    assert [(into / name).read_text() for name in ("a/b", "c", "d")] == ["x"] * 3
    assert [stat.S_IMODE((into / name).stat().st_mode) for name in ("a", "a/b")] == [0o755] * 2


@pytest.mark.parametrize(
    "entries",
    [
        [("../outside", FILE, "x")],
        [("{outside}", FILE, "x")],
        [("up", LINK, ".."), ("up/outside", FILE, "x")],
        [("up", LINK, ".."), ("up/outside", LINK, "x")],
        [("out", LINK, "{outside}"), ("out", FILE, "x")],
        [("mine", HARD, "../archive")],
        [("out", LINK, "../archive"), ("mine", HARD, "out")],
        [("null", DEVICE, "")],
        [("bomb", FILE, "0" * 1001)],
    ],
)
def test_nothing_lands_outside_or_grows_without_bound(tmp_path, entries):
    outside = tmp_path / "outside"
    with pytest.raises(BadArchiveError):
        unpacked(tmp_path, *((a.format(outside=outside), kind, b.format(outside=outside)) for a, kind, b in entries))
    assert not outside.exists()
    assert not outside.is_symlink()


def test_a_zip_is_unpacked_and_a_program_that_ends_with_one_is_not(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr("dir/name", "x")
    (into := tmp_path / "into").mkdir()
    unpack(path, into, 100)
    assert (into / "dir/name").read_text() == "x"
    path.write_bytes(b"#!/usr/bin/env python3\n" + path.read_bytes())
    assert not is_archive(path)


def test_what_cannot_be_read_is_refused_and_a_compressed_file_is_kept(tmp_path):
    path = tmp_path / "download"
    unpacked(tmp_path, ("a", FILE, "x"))
    tar = lzma.decompress((tmp_path / "archive").read_bytes())
    for content, words in (
        (b"\x28\xb5\x2f\xfd" + tar, "zstd is not supported"),
        (gzip.compress(tar)[:40], "damaged"),
        (gzip.compress(tar)[:10] + b"\xff" * 50, "damaged"),
        (lzma.compress(tar)[:40], "damaged"),
        (tar[:300], "damaged"),
    ):
        path.write_bytes(content)
        with pytest.raises(BadArchiveError, match=words):
            is_archive(path)
    path.write_bytes(gzip.compress(b"a,b\n" * 1000))
    assert not is_archive(path)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_corrupt_zip_is_called_damaged(tmp_path, method):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("name", bytes(range(256)) * 4)
    content = path.read_bytes()
    path.write_bytes(content[:38] + b"\xff" * 20 + content[58:])
    with pytest.raises(BadArchiveError, match="damaged"):
        unpack(path, tmp_path / "into", 10_000)
