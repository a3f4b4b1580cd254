"""The methods of `Client` for outside schedulers and frameworks. The loops in `packhorse.scheduling` call them."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from packhorse.client._files import as_documents
from packhorse.client._transport import Transport
from packhorse.wire import api

_SNAPSHOT_S = 60.0  # the extra time allowed for a reply that is a snapshot of the whole cell


class SchedulersMixin:
    """Adds the protocols for shared-state schedulers and for offers to `Client`."""

    default_namespace: str
    _transport: Transport

    def schedulers(self) -> list[api.SchedulerStatus]:
        """List the outside schedulers and frameworks that are connected, or that a waiting job names."""
        return self._transport.call("GET", "/v1/schedulers", list[api.SchedulerStatus])

    def sync(self, scheduler: str, request: api.SyncRequest) -> api.CellUpdate:
        """Return a snapshot of the cell or the changes since the last reply, and the jobs for this replica."""
        path = path_of("schedulers", scheduler, "sync")
        return self._transport.call_slowly(path, api.CellUpdate, request, request.wait_s + _SNAPSHOT_S)

    def propose(self, scheduler: str, plan: api.PlanRequest) -> api.PlanResult:
        """Propose placements for one job, and return which were accepted and which conflicted.

        The request is never retried. After a failure, the next `sync` shows whether the placements were made.
        """
        return self._transport.call_once("POST", path_of("schedulers", scheduler, "plans"), api.PlanResult, plan)

    def register_framework(self, name: str, task: Mapping[str, Any]) -> None:
        """Register a framework. It is offered room that would hold one task of the job template `task`."""
        request = api.FrameworkRequest(as_documents([task], self.default_namespace)[0])
        self._transport.call("PUT", path_of("frameworks", name), type(None), request)

    def deregister_framework(self, name: str) -> None:
        """Stop the offers to a framework. Its tasks keep running."""
        self._transport.call("DELETE", path_of("frameworks", name), type(None))

    def offers(self, framework: str, *, wait_s: float = 0) -> api.OpenOffers:
        """Return a framework's open offers and its waiting jobs. If there is no offer, wait up to `wait_s` for one."""
        return self._transport.call("GET", path_of("frameworks", framework, "offers"), api.OpenOffers, wait=wait_s)

    def accept_offer(
        self, framework: str, offer: str, *jobs: Mapping[str, Any], waiting: Iterable[api.WaitingJob] = ()
    ) -> list[api.PlanResult]:
        """Submit `jobs`, and place the tasks of the `waiting` jobs and then of `jobs` in the offered room.

        If the offer has expired or was withdrawn, this raises NotFoundError and submits no job.
        """
        request = api.AcceptRequest(
            waiting=[api.JobName(each.namespace, each.name) for each in waiting],
            jobs=as_documents(jobs, self.default_namespace),
        )
        path = path_of("frameworks", framework, "offers", offer, "accept")
        return self._transport.call("POST", path, list[api.PlanResult], request)

    def decline_offer(self, framework: str, offer: str, request: api.DeclineRequest) -> None:
        """Decline an offer. `request` says which further offers to hold back, and for how long."""
        self._transport.call("POST", path_of("frameworks", framework, "offers", offer, "decline"), type(None), request)


def path_of(*parts: str) -> str:
    """Return the route under `/v1` that has these segments, each quoted for a URL."""
    return "/".join(("/v1", *(quote(part, safe="") for part in parts)))
