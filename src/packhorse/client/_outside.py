"""The calls of outside schedulers and frameworks. `packhorse.scheduling` has the loops that make them."""

from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import quote

from packhorse.client._files import as_documents
from packhorse.client._transport import Transport
from packhorse.wire import api

_SNAPSHOT_S = 60.0


class Outside:
    default_namespace: str
    _transport: Transport

    def schedulers(self) -> list[api.SchedulerStatus]:
        """The outside schedulers and frameworks that are present, or that a waiting job names."""
        return self._transport.call("GET", "/v1/schedulers", list[api.SchedulerStatus])

    def sync(self, scheduler: str, request: api.SyncRequest) -> api.CellUpdate:
        path = path_of("schedulers", scheduler, "sync")
        return self._transport.call_slowly(path, api.CellUpdate, request, request.wait_s + _SNAPSHOT_S)

    def propose(self, scheduler: str, plan: api.PlanRequest) -> api.PlanResult:
        """It is sent once. After a failure, the next `sync` shows what became of it."""
        return self._transport.call_once("POST", path_of("schedulers", scheduler, "plans"), api.PlanResult, plan)

    def register_framework(self, name: str, task: Mapping[str, Any]) -> None:
        """Ask for offers of room that would hold a task of this job."""
        request = api.FrameworkRequest(as_documents([task], self.default_namespace)[0])
        self._transport.call("PUT", path_of("frameworks", name), type(None), request)

    def deregister_framework(self, name: str) -> None:
        self._transport.call("DELETE", path_of("frameworks", name), type(None))

    def offers(self, framework: str, *, wait_s: float = 0) -> api.OpenOffers:
        return self._transport.call("GET", path_of("frameworks", framework, "offers"), api.OpenOffers, wait=wait_s)

    def accept_offer(
        self, framework: str, offer: str, *jobs: Mapping[str, Any], waiting: Iterable[api.WaitingJob] = ()
    ) -> list[api.PlanResult]:
        """NotFoundError if it has expired or was rescinded, and then no job is submitted."""
        request = api.AcceptRequest(
            waiting=[api.JobName(each.namespace, each.name) for each in waiting],
            jobs=as_documents(jobs, self.default_namespace),
        )
        path = path_of("frameworks", framework, "offers", offer, "accept")
        return self._transport.call("POST", path, list[api.PlanResult], request)

    def decline_offer(self, framework: str, offer: str, request: api.DeclineRequest) -> None:
        self._transport.call("POST", path_of("frameworks", framework, "offers", offer, "decline"), type(None), request)


def path_of(*parts: str) -> str:
    return "/".join(("/v1", *(quote(part, safe="") for part in parts)))
