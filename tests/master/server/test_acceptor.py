import asyncio
import contextlib
import itertools
import socket
import ssl
from types import SimpleNamespace

import pytest

from packhorse.master.crypto.authority import Authority, new_authority
from packhorse.master.server import acceptor
from packhorse.master.shards import handshakes
from packhorse.wire.tokens import agents_context, pinned_context


def first_packet(context):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(incoming, outgoing).do_handshake()
    return outgoing.read()


def test_a_crowd_of_agents_is_thinned_and_a_user_behind_it_gets_in(tmp_path, monkeypatch):
    monkeypatch.setattr(handshakes, "_MOST_WAITING", 10)
    authority, served = Authority(new_authority()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    (tmp_path / "pem").write_bytes(authority.issue(["localhost"], 60))
    served.load_cert_chain(tmp_path / "pem")

    async def is_answered(connection):
        with connection, contextlib.suppress(ConnectionError):
            connection.setblocking(False)
            return bool(await asyncio.get_running_loop().sock_recv(connection, 1))
        return False

    async def story():
        with socket.create_server(("127.0.0.1", 0), backlog=100) as listener:
            callers = [socket.create_connection(listener.getsockname()) for _ in range(51)]
            for caller, context in zip(callers, [agents_context] * 50 + [pinned_context], strict=True):
                caller.sendall(first_packet(context(authority.der)))
            queue = handshakes.Handshakes(served, asyncio.Protocol)
            with acceptor.Acceptor(listener, queue, SimpleNamespace(are_wanted=False)):
                *agents, user = await asyncio.gather(*map(is_answered, callers))
            return sum(agents), user, queue.is_crowded

    assert asyncio.run(story()) == (10, True, True)


@pytest.mark.parametrize(("ready_after", "taker"), [(2, "a shard"), (10**6, "the master")])
def test_a_link_waits_a_little_for_a_shard_that_is_starting(ready_after, taker, monkeypatch):
    monkeypatch.setattr(acceptor, "_SHARD_WAIT_S", 1)
    monkeypatch.setattr(acceptor, "_TRY_AGAIN_S", 0.01)
    context, tries = agents_context(Authority(new_authority()).der, for_link=True), itertools.count()

    async def story():
        taken = asyncio.get_running_loop().create_future()

        def take(connection, who):
            connection.close()
            taken.set_result(who)
            return True

        shards = SimpleNamespace(
            are_wanted=True, hand_over=lambda each: next(tries) == ready_after and take(each, "a shard")
        )
        own = SimpleNamespace(queue=lambda each: take(each, "the master"))
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as agent,
            acceptor.Acceptor(listener, own, shards),
        ):
            agent.sendall(first_packet(context))
            return await taken

    assert asyncio.run(story()) == taker
