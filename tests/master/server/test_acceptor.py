import asyncio
import contextlib
import socket
import ssl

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
            with acceptor.Acceptor(listener, queue, hand_over=lambda connection: False):
                *agents, user = await asyncio.gather(*map(is_answered, callers))
            return sum(agents), user, queue.is_crowded

    assert asyncio.run(story()) == (10, True, True)
