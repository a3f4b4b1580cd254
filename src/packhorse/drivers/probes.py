"""Runs HTTP, TCP and command checks. Each function returns what was wrong, or "" if the check passed."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Sequence

from packhorse.drivers.sandbox import CommandSession
from packhorse.model.quantities import format_duration

_MOST_OUTPUT_BYTES = 200


async def within(timeout_s: float, probe: Awaitable[str]) -> str:
    try:
        async with asyncio.timeout(timeout_s):
            return await probe
    except TimeoutError:
        return f"no answer within {format_duration(timeout_s)}"
    except OSError as error:
        return os.strerror(error.errno).lower() if (error.errno or 0) > 0 and error.errno else str(error)


async def over_network(addresses: Sequence[tuple[str, int]], path: str | None) -> str:
    """Check the first of the addresses that accepts a connection. A redirect counts as success, and is not followed."""
    host, port = addresses[0]
    try:
        reader, writer = await asyncio.open_connection(host, port)
    except OSError:
        if not addresses[1:]:
            raise
        return await over_network(addresses[1:], path)
    try:
        if path is None:
            return ""
        headers = f"Host: localhost:{port}\r\nUser-Agent: packhorse-check\r\nConnection: close"
        writer.write(f"GET {path} HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        head = await _up_to(reader, len("HTTP/1.1 200"))
        with contextlib.suppress(OSError, TimeoutError):  # many servers log an error if nobody takes their reply
            async with asyncio.timeout(0.2):
                await _up_to(reader, 65_536)
    finally:
        writer.close()
    if not (head.startswith(b"HTTP/1.") and (status := head[9:12]).isdigit()):
        return "the reply is not HTTP"
    return "" if 200 <= int(status) < 400 else f"GET {path} answered {int(status)}"


async def by_command(opening: Awaitable[CommandSession], *, quote_output: bool) -> str:
    session, output = await opening, b""
    try:
        await session.end_input()
        while chunk := await session.read():
            output = (output + chunk.data)[:_MOST_OUTPUT_BYTES]
        code = await session.wait()
    finally:
        await session.close()
    said = " ".join(output.decode(errors="replace").split()) if quote_output else ""
    return f"its command exited with code {code}" + f": {said}" * bool(said) if code else ""


async def _up_to(reader: asyncio.StreamReader, size: int) -> bytes:
    try:
        return await reader.readexactly(size)
    except asyncio.IncompleteReadError as short:
        return short.partial
