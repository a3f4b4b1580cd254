"""Whether the agents of `dev` can give out service addresses, and from which ranges."""

import contextlib
import os
import re
import shutil
import subprocess
from ipaddress import IPv4Network
from itertools import islice

from packhorse.agent.discovery.nat import trial_script
from packhorse.cli.agent import engine_socket

_POOL = IPv4Network("198.18.0.0/15")


def missing(machines: int) -> list[str]:
    """What this computer lacks for them. It changes nothing."""
    lacks = [] if _has_engine() else ["Docker or Podman"]
    lacks += ["root"] * bool(os.geteuid()) + ["nftables"] * (not shutil.which("nft"))
    if not lacks and _nft("--check", "--file", "-", given=trial_script(_POOL)) is None:
        return ["the right to use nftables, on Linux 5.6 or later"]
    return lacks or [f"free addresses in {_POOL}"] * (len(free_ranges(machines)) < machines)


def free_ranges(machines: int) -> list[IPv4Network]:
    """One for each agent. They share this computer's nftables with each other, and perhaps with another cell."""
    named = re.findall(r"ip daddr (198\.1[89]\.[\d.]+/\d+)", _nft("--terse", "list", "ruleset") or "")
    taken = {IPv4Network(each, strict=False) for each in named}
    return list(islice((each for each in _POOL.subnets(new_prefix=24) if not any(map(each.overlaps, taken))), machines))


def _has_engine() -> bool:
    with contextlib.suppress(ValueError, OSError):
        socket = engine_socket(os.environ.get("PACKHORSE_ENGINE") or "auto")
        return socket is not None and socket.exists()
    return False


def _nft(*arguments: str, given: str = "") -> str | None:
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["nft", *arguments], input=given, capture_output=True, text=True, check=True).stdout
    return None
