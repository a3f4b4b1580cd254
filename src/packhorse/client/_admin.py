"""The methods of `Client` that operate a cell: machines, rebalancing, namespaces, tokens and sessions."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal
from urllib.parse import quote

from packhorse.client._errors import NotFoundError, RefusedError
from packhorse.client._transport import Transport
from packhorse.model.names import JOB_NAME
from packhorse.wire import api


class AdminMixin:
    """Adds the methods for machines, rebalancing, namespaces, tokens and sessions to `Client`."""

    def __init__(self, transport: Transport) -> None:
        self._call = transport.call
        self._all_pages = transport.all_pages

    def cell(self) -> api.CellInfo:
        """Return the cell's masters, version, epoch, revision and policies."""
        return self._call("GET", "/v1/cell", api.CellInfo)

    def machines(self, *names: str) -> list[api.MachineStatus]:
        """Return the status of the named machines, or of all machines if none is named."""
        return self._all_pages("/v1/machines", list[api.MachineStatus], name=list(names) or None)

    def drain(self, *machines: str, undo: bool = False, deadline_s: float | None = None) -> list[api.MachineStatus]:
        """Place no new tasks on these machines, and move their services away. `undo` ends the drain.

        After `deadline_s` seconds, the remaining tasks other than system tasks are stopped. This call does not wait.
        """
        request = api.DrainRequest(list(machines), undo, deadline_s)
        return self._call("POST", "/v1/machines/drain", list[api.MachineStatus], request)

    def cordon(self, *machines: str, undo: bool = False) -> list[api.MachineStatus]:
        """Place no new tasks on these machines, and leave their current tasks running. `undo` removes the cordon."""
        return self._call(
            "POST", "/v1/machines/cordon", list[api.MachineStatus], api.CordonRequest(list(machines), undo)
        )

    def abandon(self, *machines: str) -> list[api.MachineStatus]:
        """Mark these silent machines as lost now, so that their tasks are replaced."""
        return self._call("POST", "/v1/machines/abandon", list[api.MachineStatus], api.AbandonRequest(list(machines)))

    def remove_machine(self, name: str) -> None:
        """Remove a drained or lost machine from the cell, and revoke its credential."""
        self._call("POST", "/v1/machines/remove", type(None), api.RemoveMachineRequest(name))

    def taint(self, machine: str, *add: str, remove: Iterable[str] = ()) -> api.MachineStatus:
        """Add taints to a machine, each written `KEY[=VALUE][:EFFECT]`, and remove those whose keys are in `remove`."""
        request = api.TaintRequest(machine, list(add), list(remove))
        return self._call("POST", "/v1/machines/taint", api.MachineStatus, request)

    def network(self) -> api.NetworkStatus:
        """Return who may connect to every task, and the namespaces and machines that are not isolated."""
        return self._call("GET", "/v1/network", api.NetworkStatus)

    def trust(self, *ranges: str, undo: bool = False) -> api.NetworkStatus:
        """Let these IP addresses or CIDR ranges connect to every task. `undo` stops that."""
        return self._call("POST", "/v1/network/trust", api.NetworkStatus, api.TrustRequest(list(ranges), undo))

    def cell_usage(self) -> api.CellUsage:
        """Return the cell's totals, compliance and possible savings. This needs a token for the whole cell."""
        return self._call("GET", "/v1/usage", api.CellUsage)

    def compliance(self) -> api.CellCompliance:
        """Return whether the cell meets its compliance goals, and why not. This needs a token for the whole cell."""
        return self._call("GET", "/v1/compliance", api.CellCompliance)

    def rebalance(self, *goals: str, apply: bool = False) -> api.RebalancePlan:
        """Plan moves of running tasks to better machines, and start them if `apply` is set.

        The goals are `blocked`, `hot`, `spread` and `empty`. If you name none, the plan pursues all four.
        """
        if apply:
            return self._call("POST", "/v1/rebalance", api.RebalancePlan, {"goals": goals})
        return self._call("GET", "/v1/rebalance/plan", api.RebalancePlan, goal=list(goals) or None)

    def rebalance_status(self) -> api.RoundStatus:
        """Return the moves of the current round of rebalancing that are under way or have not begun."""
        return self._call("GET", "/v1/rebalance", api.RoundStatus)

    def cancel_rebalance(self) -> api.RoundStatus:
        """Cancel the moves that have not begun, and return the round as it was before the call."""
        return self._call("DELETE", "/v1/rebalance", api.RoundStatus)

    def namespaces(self) -> list[api.NamespaceStatus]:
        """List the namespaces that the token can see."""
        return self._all_pages("/v1/namespaces", list[api.NamespaceStatus])

    def namespace(self, name: str) -> api.NamespaceStatus:
        """Return a namespace's settings and its use of its quota."""
        return self._call("GET", _namespace_path(name), api.NamespaceStatus)

    def grants_in_use(self, namespace: str) -> list[api.GrantUse]:
        """List the grants that a namespace's jobs need. Jobs do not declare `metadata` or the grants to other ports."""
        return self._call("GET", _namespace_path(namespace) + "/grants", list[api.GrantUse])

    def create_namespace(self, name: str, settings: Mapping[str, Any] | None = None) -> api.NamespaceStatus:
        """Create a namespace. `settings` has the fields of a namespace file."""
        if (settings or {}).get("name", name) != name:
            raise RefusedError(f"the settings are for another namespace than {name}")
        return self._call("POST", "/v1/namespaces", api.NamespaceStatus, {**(settings or {}), "name": name})

    def change_namespace(self, name: str, settings: Mapping[str, Any], *, replace: bool = False) -> api.NamespaceStatus:
        """Change a namespace's settings. Nested mappings are merged, and a value of None restores a default.

        With `replace`, every setting that you leave out also returns to its default. If the namespace has jobs and
        its `isolation` is off, you must not leave that setting out.
        """
        return self._call("PATCH", _namespace_path(name), api.NamespaceStatus, dict(settings), replace=replace)

    def remove_namespace(self, name: str) -> None:
        """Remove a namespace that has no jobs. Tokens that are valid only for this namespace are revoked."""
        self._call("DELETE", _namespace_path(name), type(None))

    def push_error_rate(self, namespace: str, percent: float) -> api.NamespaceStatus:
        """Report a namespace's error rate. The master uses the rate for five minutes, or until the next report."""
        path = _namespace_path(namespace) + "/error-rate"
        return self._call("POST", path, api.NamespaceStatus, api.ErrorRateRequest(percent))

    def tokens(self) -> list[api.TokenStatus]:
        """List this client's token, without its value. An administrator also sees the tokens within the same scope."""
        return self._all_pages("/v1/tokens", list[api.TokenStatus])

    def create_token(
        self, name: str, role: str, *, namespaces: Iterable[str] | None, expires_in_s: float | None = None
    ) -> api.NewToken:
        """Create a token. Only this reply ever shows its value.

        `role` is `viewer`, `deployer`, `submitter`, `administrator`, `scheduler` or `proxy`. `namespaces=None` makes
        the token valid for the whole cell. Without `expires_in_s`, the token never expires.
        """
        if expires_in_s is not None and not math.isfinite(expires_in_s):  # JSON would send null, meaning "never"
            raise RefusedError("expires_in_s must be a finite number, or None")
        scope = None if namespaces is None else [namespaces] if isinstance(namespaces, str) else list(namespaces)
        request = {"name": name, "role": role, "namespaces": scope, "expires_in_s": expires_in_s}
        return self._call("POST", "/v1/tokens", api.NewToken, request)

    def rotate_token(self, name: Literal["join", "admin"]) -> api.RotatedToken:
        """Replace the join token or the first operator's token, and return the new value."""
        return self._call("POST", f"/v1/tokens/{quote(name, safe='')}/rotate", api.RotatedToken)

    def revoke_token(self, name: str) -> None:
        """Revoke a token at once. `name` may also be `join`, or `machine:NAME` for an agent's credential."""
        if not name[:1].isalnum() or "/" in name:
            raise NotFoundError(f"there is no token {name[:70]!r}")
        self._call("DELETE", f"/v1/tokens/{quote(name, safe='', errors='replace')}", type(None))

    def whoami(self) -> api.Caller:
        """Return the name and the roles of this client's token or session."""
        return self._call("GET", "/v1/caller", api.Caller)

    def sessions(self) -> list[api.SessionStatus]:
        """List this client's own sessions. An administrator also sees the sessions within the same scope."""
        return self._all_pages(api.SESSIONS_PATH, list[api.SessionStatus])

    def end_session(self, session_id: str = "current") -> None:
        """End a session at once. By default it is this client's own."""
        if not (session_id.isascii() and session_id.isalnum()):
            raise NotFoundError(f"there is no session {session_id[:70]!r}")
        self._call("DELETE", f"{api.SESSIONS_PATH}/{session_id}", type(None))

    def sign_in_status(self) -> api.SignInStatus:
        """Return the settings of single sign-on without their secrets, and any problem with reaching a provider."""
        return self._call("GET", api.SIGN_IN_SETTINGS_PATH, api.SignInStatus)

    def set_sign_in(self, settings: Mapping[str, Any]) -> api.SignInChange:
        """Replace the settings of single sign-on. `settings` has the fields of the file, and names no other file."""
        return self._call("PUT", api.SIGN_IN_SETTINGS_PATH, api.SignInChange, dict(settings))


def _namespace_path(name: str) -> str:
    if not JOB_NAME.allows(name):
        raise NotFoundError(f"there is no namespace {name[:70]!r}")
    return f"/v1/namespaces/{name}"
