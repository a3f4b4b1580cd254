"""Maintains the agent's nftables table, which maps service addresses to endpoints in the kernel.

Each write replaces the whole table in one transaction. Open connections are tracked by conntrack, so they keep their
endpoint.
"""

import asyncio
import contextlib
from asyncio.subprocess import PIPE
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address, IPv4Network

from packhorse.files import SetupError

Target = tuple[IPv4Address, int]  # typed, so that nothing but numbers reaches the script


class NatTable:
    """One agent's nftables table. Its methods raise SetupError."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._written = ""

    async def claim(self) -> None:
        """Create the table if it is missing, and fail at once if nft cannot be used. Existing rules stay in force."""
        await _run_nft(f"table ip {self._name}")

    async def write(
        self, network: IPv4Network, routes: Mapping[Target, Sequence[Target]], resolver: Target | None
    ) -> None:
        if (text := _script(self._name, network, routes, resolver)) != self._written:
            await _run_nft(text)
            self._written = text

    async def restore(self) -> bool:
        """Write the table again if it has been deleted or flushed, and return whether it had been."""
        if not self._written:
            return False
        with contextlib.suppress(SetupError):
            if b"@services" in await _run_nft(f"list chain ip {self._name} arriving"):
                return False
        await _run_nft(self._written)
        return True


def trial_script(network: IPv4Network) -> str:
    """Return a script that has every kind of rule, for `nft --check`."""
    target = network[1], 1
    return _script("packhorse_trial", network, {target: [target]}, target)


async def try_out(network: IPv4Network) -> None:
    """Raise SetupError if the kernel would refuse the rules. This changes nothing."""
    await _run_nft(trial_script(network), "--check")


def _script(
    table: str, network: IPv4Network, routes: Mapping[Target, Sequence[Target]], resolver: Target | None
) -> str:
    chains, entries = [], []
    for number, ((address, port), targets) in enumerate(each for each in routes.items() if each[1]):
        choices = ", ".join(f"{at} : {host} . {to}" for at, (host, to) in enumerate(targets))
        rule = f"meta l4proto tcp dnat ip addr . port to numgen random mod {len(targets)} map {{ {choices} }}"
        chains.append(f"chain s{number} {{ {rule}; }}")
        entries.append(f"{address} . {port} : goto s{number}")
    elements = f"elements = {{ {', '.join(entries)} }};" if entries else ""
    to_dns = (
        f"ip daddr {network[1]} meta l4proto {{ tcp, udp }} th dport 53 dnat to {resolver[0]}:{resolver[1]};"
        if resolver
        else ""
    )
    lookup = f"{to_dns} ip daddr {network} ip daddr . tcp dport vmap @services;"
    # A packet that is still addressed to the range has no endpoint. It is rejected at once, and never leaves the
    # machine.
    refuse = f"ip daddr {network} meta l4proto tcp reject with tcp reset; ip daddr {network} reject;"
    return "\n".join(
        (
            f"table ip {table}",
            f"delete table ip {table}",
            f"table ip {table} {{",
            *chains,
            f"map services {{ type ipv4_addr . inet_service : verdict; {elements} }}",
            f"chain arriving {{ type nat hook prerouting priority -110; {lookup} }}",
            f"chain local {{ type nat hook output priority -110; {lookup} }}",
            # Replies must pass back through this table, even from a container on the same bridge.
            f"chain leaving {{ type nat hook postrouting priority 90; ct original ip daddr {network} masquerade; }}",
            f"chain refused {{ type filter hook forward priority -10; {refuse} }}",
            f"chain refused_locally {{ type filter hook output priority -10; {refuse} }}",
            "}\n",
        )
    )


async def _run_nft(text: str, *flags: str) -> bytes:
    try:
        process = await asyncio.create_subprocess_exec(
            "nft", *flags, "--file", "-", stdin=PIPE, stdout=PIPE, stderr=PIPE
        )
    except OSError as error:
        raise SetupError(f"service addresses need the nft program ({error.strerror}); install nftables") from error
    try:
        async with asyncio.timeout(30):
            output, problem = await process.communicate(text.encode())
    except TimeoutError:
        process.kill()
        raise SetupError("nft did not answer in 30 s, so the service addresses may be out of date") from None
    if process.returncode:
        first_line = problem.decode(errors="replace").strip().partition("\n")[0]
        raise SetupError(f"nft refused the service addresses, which need root and Linux 5.6 or later: {first_line}")
    return output
