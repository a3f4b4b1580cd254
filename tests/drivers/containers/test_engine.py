import asyncio
import json
import struct
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packhorse.drivers.containers.engine import (
    EngineClient,
    EngineDownError,
    EngineError,
    EngineHungError,
    Frames,
    negotiate,
)
from packhorse.drivers.containers.logins import login_header
from packhorse.model.assets import Assets
from packhorse.model.image import Image


@given(st.lists(st.tuples(st.binary(), st.booleans())), st.integers(1, 20))
def test_frames_come_apart_however_the_stream_is_cut(outputs, size):
    stream = b"".join(struct.pack(">BxxxL", 1 + is_error, len(data)) + data for data, is_error in outputs)
    frames = Frames()
    assert [each for at in range(0, len(stream), size) for each in frames.feed(stream[at : at + size])] == outputs


def test_the_newest_version_in_common_is_spoken():
    assert [negotiate(*each) for each in (("1.41", "1.12"), ("1.52", "1.44"), ("1.60", "1.50"))] == [
        "1.41",
        "1.47",
        "1.50",
    ]
    with pytest.raises(EngineDownError, match="upgrade"):
        negotiate("1.39", "1.12")


async def ask_a_shaky_engine(method, statuses):
    """The status that the caller ends with, and how many of the engine's answers were not needed."""
    left, greeting = list(statuses), {"ApiVersion": "1.41", "NCPU": 1, "IPAM": {"Config": []}}

    async def answer(reader, writer):
        is_greeting = b"/containers/" not in await reader.readuntil(b"\r\n\r\n")
        status = 200 if is_greeting else left.pop(0)
        body = greeting if is_greeting else {"message": "read /proc/2410/cgroup: no such process"}
        writer.write(f"HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n{json.dumps(body)}".encode())
        writer.close()

    with tempfile.TemporaryDirectory() as short:
        async with await asyncio.start_unix_server(answer, socket := Path(short, "api.sock")):
            await (engine := EngineClient(socket)).greet()
            try:
                await engine.call(method, "/containers/brief/json")
            except EngineError as error:
                return error.status, len(left)
    return 200, len(left)


@pytest.mark.parametrize(
    ("method", "statuses", "outcome"),
    [
        ("GET", [500, 200], (200, 0)),
        ("GET", [500, 500, 500, 200], (500, 1)),
        ("GET", [404, 200], (404, 1)),
        ("POST", [500, 200], (500, 1)),
    ],
)
def test_only_a_read_that_gets_a_server_error_is_tried_again(method, statuses, outcome):
    assert asyncio.run(ask_a_shaky_engine(method, statuses)) == outcome


def test_an_engine_that_is_being_greeted_does_not_count_as_stopped():
    """A task's exit code would be given up, just as a frozen engine came back to tell it."""

    async def story(socket):
        asked, engine = asyncio.Event(), EngineClient(socket)

        async def answer_only_pings(reader, writer):
            if b"/_ping" not in await reader.readuntil(b"\r\n\r\n"):
                asked.set()
                await reader.read()
            writer.write(b"HTTP/1.1 200 -\r\nConnection: close\r\n\r\nOK")
            writer.close()

        async def refusal():
            with pytest.raises(EngineDownError) as raised:
                await engine.find("/containers/done/json")
            return raised.type

        before = await refusal()
        async with await asyncio.start_unix_server(answer_only_pings, socket):
            greeting = asyncio.create_task(engine.greet())
            await asked.wait()
            meanwhile = await refusal()
            greeting.cancel()
        return before, meanwhile

    with tempfile.TemporaryDirectory() as short:
        assert asyncio.run(story(Path(short, "api.sock"))) == (EngineDownError, EngineHungError)


def test_a_login_goes_only_to_the_registry_of_the_main_image():
    assets = Assets("team", ("registry.test/app", "other.test/side"), login="key", secret_values={"key": b"a:b\n"})
    assert [bool(login_header(assets, each)) for each in ("registry.test", "other.test")] == [True, False]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("python", "docker.io/library/python:latest"),
        ("index.docker.io/team/app:1.0", "docker.io/team/app:1.0"),
        ("localhost/app", "localhost/app:latest"),
        ("registry.test:5000/a/b_c:v1@sha256:" + "0" * 64, "registry.test:5000/a/b_c@sha256:" + "0" * 64),
    ],
)
def test_an_image_has_one_spelling(written, meant):
    assert str(Image.parse(written)) == meant


@pytest.mark.parametrize("written", ["App", "a b", "../containers/x", "app:", "app?all=1", "a@sha256:12", "a" * 500])
def test_what_is_no_image_never_reaches_an_engine(written):
    with pytest.raises(ValueError, match="not an image"):
        Image.parse(written)
