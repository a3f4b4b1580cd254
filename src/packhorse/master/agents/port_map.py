"""Publishes the port map to the agents that keep a firewall."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import cast

from msgspec import Raw, structs

from packhorse import background
from packhorse.cell.cell import Cell
from packhorse.master.encoding import to_msgpack
from packhorse.master.views.port_map import holds_ports, machine_ports, network_policy
from packhorse.master.views.route_ports import routed_ports
from packhorse.model.attempt import Assignment
from packhorse.model.change import Change, JobRemoved, NamespaceRemoved
from packhorse.model.job import Job, JobKey
from packhorse.model.machine import Machine
from packhorse.model.namespace import Namespace
from packhorse.model.network import MachineListeners, MachinePorts, NetworkPolicy, NetworkSettings
from packhorse.wire import link as wire

Send = Callable[[bytes], None]

# Changes share a broadcast for about four times as long as it takes, within these bounds.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.05, 0.6
_WAIT_FOR_EACH_S = 60e-6
_MOST_DEFERRED = 32


class _Differences:
    """Turns the changes of each commit into the entries of the port map that may differ."""

    def __init__(self) -> None:
        self._start_over = True
        self._policy: NetworkPolicy | None = None
        self._holding: set[int] = set()  # the assignments whose ports are in the map
        self._access: dict[JobKey, object] = {}  # for each job with ports, what says who may connect

    def since_last_commit(self, cell: Cell, changes: Iterable[Change]) -> wire.PortMap:
        """Return what the changes may alter. The first call returns everything, as does the one after a failure."""
        if self._start_over:
            self._policy, self._holding, self._access = None, set(), {}
            residents = (each for on_machine in cell.residents.values() for each in on_machine.values())
            changes = [cell.network, *cell.machines.values(), *(job.job for job in cell.jobs.values()), *residents]
        self._start_over = True  # unless this call gets to its end
        news, touched = wire.PortMap(epoch=cell.counters.epoch), dict[str, None]()
        policy_touched = False
        for change in changes:
            if type(change) in (Namespace, NamespaceRemoved, NetworkSettings):
                policy_touched = True
            else:
                touched |= dict.fromkeys(self._machines_touched_by(cell, change))
        if policy_touched and (policy := network_policy(cell)) != self._policy:
            self._policy = news.policy = policy
        for machine in map(cell.machines.__getitem__, touched):
            if machine.removed or machine.agentless:
                news.removed.append(machine.name)
            else:
                news.machines.append(machine_ports(cell, machine))
        self._start_over = False
        return news

    def _machines_touched_by(self, cell: Cell, change: Change) -> Iterable[str]:
        match change:
            case Assignment() if change.ports and holds_ports(change) != (change.id in self._holding):
                self._holding ^= {change.id}
                return [change.machine]
            case Assignment() if not change.live and cell.machines[change.machine].spec.one_namespace:
                return [change.machine]
            case Machine():
                return [change.name]
            case MachineListeners():
                return [change.machine]
            case Job() if (job := cell.jobs.get(change.key)) and job.has_ports:
                access = job.spec.allow, [routed_ports(job, version) for version in job.specs]
                if self._access.get(job.key) != access:
                    self._access[job.key] = access
                    return [each.machine for each in job.live()]
            case JobRemoved():
                self._access.pop(change.job, None)
        return []


class _Buckets:
    """The entries of the map, encoded once and divided into buckets. A bucket's digest is the XOR of its entries'."""

    def __init__(self) -> None:
        self.entries: dict[str, MachinePorts] = {}
        self.digests: dict[int, int] = {}
        self._encoded = defaultdict[int, dict[str, Raw]](dict)

    def put(self, name: str, entry: MachinePorts | None) -> None:
        bucket = wire.bucket_of(name)
        digest = self.digests.get(bucket, 0)
        if self.entries.pop(name, None):
            digest ^= _digest_of(self._encoded[bucket].pop(name))
        if entry:
            self.entries[name], self._encoded[bucket][name] = entry, (encoded := Raw(to_msgpack(entry)))
            digest ^= _digest_of(encoded)
        self.digests[bucket] = digest

    def complete(self, news: wire.PortMap, held: dict[int, int]) -> None:
        """Put into a message what an agent with these digests lacks."""
        news.whole = [each for each in self.digests.keys() | held if self.digests.get(each, 0) != held.get(each, 0)]
        news.digests = {bucket: self.digests.get(bucket, 0) for bucket in news.whole}
        lacking = chain.from_iterable(self._encoded.get(bucket, {}).values() for bucket in news.whole)
        news.machines = cast(list[MachinePorts], list(lacking))


def _digest_of(encoded: Raw) -> int:
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest())


class PortMapPublisher:
    """Sends each subscriber the entries of the port map that it lacks, and afterwards those that change.

    The map is read from the cell as a step leaves it, and is sent only once that step is durable. An agent gets the map
    of a commit before the orders of that commit, so a task's ports are closed, and its peers' are open, when it starts.
    """

    def __init__(self) -> None:
        self._newcomers: dict[Send, dict[int, int]] = {}  # those that have been sent nothing, with their digests
        self._sent: dict[Send, int] = {}  # the others, with the `_version` that each has been sent
        self._timer: asyncio.TimerHandle | None = None
        self._prepared: wire.PortMap | None = None
        self.end_term()

    def end_term(self) -> None:
        """Forget the cell. Every link has unsubscribed."""
        self._differences = _Differences()
        self._prepared = None
        # The durable map. It has no policy until the first step that has a subscriber is committed.
        self._policy: NetworkPolicy | None = None
        self._buckets = _Buckets()
        self._newest_address_s = 0.0
        self._epoch = self._version = 0
        # What has changed since the last broadcast, and the message that says so.
        self._changed: dict[str, MachinePorts | None] = {}
        self._changed_policy: NetworkPolicy | None = None
        self._message = b""

    def subscribe(self, send: Send, digests: dict[int, int]) -> None:
        if send not in self._sent:
            self._newcomers[send] = digests

    def unsubscribe(self, send: Send) -> None:
        self._newcomers.pop(send, None)
        self._sent.pop(send, None)

    def prepare(self, cell: Cell, changes: list[Change]) -> None:
        """Work out what a step changes in the map. A cell whose agents have no firewall pays nothing."""
        if self._newcomers or self._policy:
            with background.contained("building the port map"):
                self._prepared = self._differences.since_last_commit(cell, changes)

    def committed(self) -> None:
        """Publish what `prepare` has worked out."""
        news, self._prepared = self._prepared, None
        if news is None:
            return
        entries = self._buckets.entries
        changed: dict[str, MachinePorts | None] = {name: None for name in news.removed if name in entries}
        changed |= {each.name: each for each in news.machines if each != entries.get(each.name)}
        if not (changed or news.policy):
            return
        can_wait = not news.policy and all(self._concerns_nobody(entries.get(name), changed[name]) for name in changed)
        self._epoch, self._version, self._message = news.epoch, self._version + 1, b""
        self._policy = news.policy or self._policy
        for name, entry in changed.items():
            self._buckets.put(name, entry)
            self._newest_address_s = max(self._newest_address_s, *(entry.addresses.values() if entry else [0.0]))
        if not self._sent:  # there is nobody to tell, and a newcomer must not be sent older news
            self._changed, self._changed_policy = {}, None
            return
        self._changed |= changed
        self._changed_policy = news.policy or self._changed_policy
        if not (self._timer or (can_wait and len(self._changed) <= _MOST_DEFERRED)):
            wait_s = min(max(_WAIT_FOR_EACH_S * len(self._sent), _SHORTEST_WAIT_S), _LONGEST_WAIT_S)
            self._timer = asyncio.get_running_loop().call_later(wait_s, self._broadcast)

    def _concerns_nobody(self, old: MachinePorts | None, new: MachinePorts | None) -> bool:
        """An agent's silence matters only to the machines that have got an address since it began."""
        if not (old and new) or structs.replace(old, silent_since=new.silent_since) != new:
            return False
        return all(each is None or each >= self._newest_address_s for each in (old.silent_since, new.silent_since))

    def catch_up(self, send: Send) -> None:
        """Send a subscriber whatever it has not been sent yet."""
        if self._policy and send in self._newcomers:
            self._sent[send] = self._version
            self._buckets.complete(
                news := wire.PortMap(epoch=self._epoch, policy=self._policy), self._newcomers.pop(send)
            )
            send(to_msgpack(news))
        elif self._sent.get(send, self._version) != self._version:
            self._sent[send] = self._version
            self._message = self._message or to_msgpack(self._news())
            send(self._message)

    def _news(self) -> wire.PortMap:
        return wire.PortMap(
            epoch=self._epoch,
            policy=self._changed_policy,
            machines=[entry for entry in self._changed.values() if entry],
            removed=[name for name, entry in self._changed.items() if not entry],
            digests={bucket: self._buckets.digests[bucket] for bucket in map(wire.bucket_of, self._changed)},
        )

    def _broadcast(self) -> None:
        self._timer = None
        for send in list(self._sent):
            self.catch_up(send)
        self._changed, self._changed_policy = {}, None
