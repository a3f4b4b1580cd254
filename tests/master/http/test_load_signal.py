import asyncio

from packhorse.master.http.asgi import HttpError
from packhorse.master.http.load_signal import LoadSignal


def headers_of_a_reply(load_signal):
    sent = []

    async def keep(message):
        sent.append(message)

    app = load_signal.wrap(lambda scope, receive, send: HttpError(400, "no").send(send))
    asyncio.run(app({}, None, keep))
    return dict(sent[0]["headers"])


def test_replies_say_that_the_master_is_busy_for_as_long_as_it_is():
    load_signal = LoadSignal()
    assert b"packhorse-busy" not in headers_of_a_reply(load_signal)
    load_signal.note(100.0, 7.0)
    load_signal.note(101.0, 7.9)
    assert (
        headers_of_a_reply(load_signal).items()
        >= {b"packhorse-busy": b"1", b"content-type": b"application/json"}.items()
    )
    load_signal.note(102.0, 8.2)
    assert b"packhorse-busy" not in headers_of_a_reply(load_signal)
