import asyncio
import json

from packhorse.master.http.redaction import Redaction
from packhorse.model.access import Credential
from tests.rigs.harness import Harness, machine


def redacted(kind, *pieces):
    harness, sent = Harness(machine("web"), machine("m1")), []
    harness.run("web")

    async def send(message):
        sent.append(message.get("body", b""))

    async def reply():
        redaction = Redaction(send, harness.cell, Credential(subject="t", digest="", namespaces=("default",)))
        await redaction({"type": "http.response.start", "headers": [(b"content-type", kind)]})
        for piece in pieces:
            await redaction({"type": "http.response.body", "body": piece, "more_body": piece is not pieces[-1]})

    asyncio.run(reply())
    return b"".join(sent)


def test_a_job_keeps_a_name_that_a_machine_also_has():
    reply = {"name": "web", "machine": "web", "summary": "web/0 is running on web."}
    shown = json.loads(redacted(b"application/json", json.dumps(reply).encode()))
    assert shown == {"name": "web", "machine": "hidden", "summary": "web/0 is running on a machine."}


def test_a_stream_may_be_cut_anywhere():
    pieces = b'id: 1\ndata: {"machine_id":"m', b'1"}\n', b"\n"
    assert redacted(b"text/event-stream", *pieces) == b'id: 1\ndata: {"machine_id":"hidden"}\n\n'
