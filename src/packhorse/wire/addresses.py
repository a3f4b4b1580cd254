"""Finds the address at which other machines can reach this one."""

import contextlib
import socket


def address_towards(host: str) -> str:
    """Return the local address that the route to `host` uses. Connecting a UDP socket sends no packet."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    return socket.gethostname()
