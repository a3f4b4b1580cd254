"""Lets a container reach itself through its job's service address.

A bridge drops a frame that would leave by the port that it came in on, unless the port is in hairpin mode.
"""

import socket
import subprocess

import msgspec


class _Link(msgspec.Struct):
    link_index: int = 0  # of a veth's other end


def allow_hairpin(pid: int) -> None:
    """Turn on hairpin mode for the container that has this process. The call blocks, and raises OSError."""
    listed = _run("nsenter", f"--net=/proc/{pid}/ns/net", "ip", "-json", "link", "show", "eth0")
    for link in msgspec.json.decode(listed, type=list[_Link]):
        _run("ip", "link", "set", socket.if_indextoname(link.link_index), "type", "bridge_slave", "hairpin", "on")


def _run(*command: str) -> bytes:
    try:
        done = subprocess.run(command, capture_output=True, check=False, timeout=10)
    except subprocess.TimeoutExpired as error:
        raise OSError(f"{command[0]} did not answer") from error
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip())
    return done.stdout
