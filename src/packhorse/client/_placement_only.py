"""The methods of `Client` for leased slots, and for virtual machines on hosts that have no agent."""

from collections.abc import Mapping
from typing import Any, Literal

from packhorse.client._files import as_documents
from packhorse.client._schedulers import path_of
from packhorse.client._transport import Transport
from packhorse.wire import api

_NOTHING = type(None)


class PlacementOnlyMixin:
    """Adds the methods to `Client` for work that Packhorse places and another system runs.

    Every change to hosts and virtual machines (VMs) needs an operator's token.
    """

    default_namespace: str
    _transport: Transport

    def lease(self, function: Mapping[str, Any]) -> api.SlotLease:
        """Lease a slot, which is room on one machine for one instance of a function.

        The request is never retried. If the reply is lost, the slot expires unused.
        """
        document = as_documents([function], self.default_namespace)[0]
        return self._transport.call_once("POST", "/v1/leases", api.SlotLease, document)

    def renew(self, lease: api.SlotLease, *, idle: bool | None = None) -> api.SlotLease:
        """Extend a lease, and mark its slot as idle or busy if `idle` is given. Raises NotFoundError if it expired."""
        return self._transport.call_slowly(_lease_path(lease, "renew"), api.SlotLease, api.RenewRequest(idle), 0)

    def release(self, lease: api.SlotLease) -> None:
        """End a lease. The request is never retried, because the lease expires even if the request fails."""
        self._transport.call_once("DELETE", _lease_path(lease), _NOTHING)

    def leases(self, function: str, *, namespace: str | None = None) -> list[api.SlotLease]:
        """List the current leases of a function."""
        path = path_of("leases", namespace or self.default_namespace, function)
        found = list[api.SlotLease]()
        while page := self._transport.call("GET", path, list[api.SlotLease], after=found[-1].id if found else 0):
            found += page
        return found

    def register_hosts(self, *hosts: Mapping[str, Any]) -> None:
        """Add or change hosts for VMs and slots. Each host has the fields of a machine in a simulator scenario."""
        self._transport.call("PUT", "/v1/hosts", _NOTHING, api.HostsRequest([dict(each) for each in hosts]))

    def place_vms(self, group: Mapping[str, Any]) -> list[api.VmStatus]:
        """Place a group of VMs, and return the host on which to start each of its `replicas`."""
        return self._transport.call(
            "POST", "/v1/vms", list[api.VmStatus], as_documents([group], self.default_namespace)[0]
        )

    def vms(self, *, due: bool = False) -> list[api.VmStatus]:
        """List all VMs. With `due`, list only those that have an action for you to carry out."""
        return [each for page in self._transport.pages("/v1/vms", list[api.VmStatus], due=due) for each in page]

    def report_vm(self, vm: api.VmStatus, news: Literal["started", "migrated", "vacated"], host: str) -> None:
        """Report that a VM has started on `host`, has migrated to it, or has left it."""
        self._transport.call("POST", _vm_path(vm, "reports"), _NOTHING, api.VmReport(news, host))

    def migrate_vm(self, vm: api.VmStatus, to: str | None = None) -> api.VmStatus:
        """Ask for room to move a VM to the host `to`, or by default to the best other host."""
        return self._transport.call("POST", _vm_path(vm, "migrate"), api.VmStatus, api.MigrateRequest(to))

    def release_vm(self, vm: api.VmStatus) -> None:
        """Remove a VM permanently, and free its room and quota."""
        self._transport.call("DELETE", _vm_path(vm), _NOTHING)


def _lease_path(lease: api.SlotLease, *more: str) -> str:
    return path_of("leases", lease.namespace, lease.function, str(lease.id), *more)


def _vm_path(vm: api.VmStatus, *more: str) -> str:
    return path_of("vms", vm.namespace, vm.name, str(vm.index), *more)
