"""The calls for leased slots, and for virtual machines on hosts that have no agent."""

from collections.abc import Mapping
from typing import Any, Literal

from packhorse.client._files import as_documents
from packhorse.client._outside import path_of
from packhorse.client._transport import Transport
from packhorse.wire import api

_NOTHING = type(None)


class Hosted:
    default_namespace: str
    _transport: Transport

    def lease(self, function: Mapping[str, Any]) -> api.SlotLease:
        """It is sent once. If the reply is lost, the slot expires unused."""
        document = as_documents([function], self.default_namespace)[0]
        return self._transport.call_once("POST", "/v1/leases", api.SlotLease, document)

    def renew(self, lease: api.SlotLease, *, idle: bool | None = None) -> api.SlotLease:
        """NotFoundError if it has expired."""
        return self._transport.call_slowly(_lease(lease, "renew"), api.SlotLease, api.RenewRequest(idle), 0)

    def release(self, lease: api.SlotLease) -> None:
        """It is sent once. If that fails, the slot expires."""
        self._transport.call_once("DELETE", _lease(lease), _NOTHING)

    def leases(self, function: str, *, namespace: str | None = None) -> list[api.SlotLease]:
        path, found = path_of("leases", namespace or self.default_namespace, function), list[api.SlotLease]()
        while page := self._transport.call("GET", path, list[api.SlotLease], after=found[-1].id if found else 0):
            found += page
        return found

    def register_hosts(self, *hosts: Mapping[str, Any]) -> None:
        """For operators, like all that changes VMs. Each is written like a scenario's machine."""
        self._transport.call("PUT", "/v1/hosts", _NOTHING, api.HostsRequest([dict(each) for each in hosts]))

    def place_vms(self, group: Mapping[str, Any]) -> list[api.VmStatus]:
        """Where each of its `replicas` should go."""
        return self._transport.call(
            "POST", "/v1/vms", list[api.VmStatus], as_documents([group], self.default_namespace)[0]
        )

    def vms(self, *, due: bool = False) -> list[api.VmStatus]:
        """All, or those for which something is due from their operator."""
        return [each for page in self._transport.pages("/v1/vms", list[api.VmStatus], due=due) for each in page]

    def report_vm(self, vm: api.VmStatus, news: Literal["started", "migrated", "vacated"], host: str) -> None:
        self._transport.call("POST", _vm(vm, "reports"), _NOTHING, api.VmReport(news, host))

    def migrate_vm(self, vm: api.VmStatus, to: str | None = None) -> api.VmStatus:
        """Be given room for it on this host, or on the best other one."""
        return self._transport.call("POST", _vm(vm, "migrate"), api.VmStatus, api.MigrateRequest(to))

    def release_vm(self, vm: api.VmStatus) -> None:
        self._transport.call("DELETE", _vm(vm), _NOTHING)


def _lease(lease: api.SlotLease, *more: str) -> str:
    return path_of("leases", lease.namespace, lease.function, str(lease.id), *more)


def _vm(vm: api.VmStatus, *more: str) -> str:
    return path_of("vms", vm.namespace, vm.name, str(vm.index), *more)
