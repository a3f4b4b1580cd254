"""Leased slots, and virtual machines on hosts that have no agent."""

from typing import Any, Literal

from msgspec import Struct

MAX_HOSTS = 10_000  # in one request

VmAction = Literal["none", "wait", "start", "migrate", "stop"]


class SlotLease(Struct, frozen=True, kw_only=True):
    id: int
    namespace: str
    function: str
    task: int  # its number in `status`, `why` and the record
    machine: str
    address: str
    gpus: list[int]
    idle: bool
    expires_in_s: float  # count it from when the request was sent
    recycled_in_s: float
    ending: str = ""  # why it will not be renewed, if it will not


class RenewRequest(Struct, frozen=True, forbid_unknown_fields=True):
    idle: bool | None = None  # None leaves it as it is


class HostsRequest(Struct, frozen=True, forbid_unknown_fields=True):
    hosts: list[dict[str, Any]]  # as a scenario has machines


class VmStatus(Struct, frozen=True, kw_only=True):
    namespace: str
    name: str
    index: int
    action: VmAction  # that is due from its operator
    host: str | None = None  # where it runs, or is to start
    to: str | None = None  # where it is to migrate
    gpus: list[int] = []  # on `to`, or else on `host`
    notice_s: float | None = None  # until it must have left `host`
    reason: str = ""


class VmReport(Struct, frozen=True, forbid_unknown_fields=True):
    news: Literal["started", "migrated", "vacated"]
    host: str


class MigrateRequest(Struct, frozen=True, forbid_unknown_fields=True):
    to: str | None = None  # None is the best other host
