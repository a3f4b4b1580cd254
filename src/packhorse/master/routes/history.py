"""Serves queries over the cell's history."""

from litestar import Response, Router, get
from litestar.di import Provide
from litestar.response import Stream
from msgspec import structs

from packhorse.formats.jobfile.placement import parse_policy
from packhorse.formats.schema.problems import invalid
from packhorse.master.core.leader import Leader
from packhorse.master.history.query import HistoryQuery, open_query
from packhorse.master.history.replay_program import ReplayRequest
from packhorse.master.history.replay_runner import ReplayRunner
from packhorse.master.http import rights
from packhorse.master.http.parameters import From, JobName, MachineName, ShortText, TaskNumber, To, span_of
from packhorse.master.views import history_rows, unmet, why
from packhorse.model.access import Credential
from packhorse.model.audit import check_action
from packhorse.model.decision import Outcome
from packhorse.model.instants import as_datetime
from packhorse.store import audit, history, occupancy, retention
from packhorse.wire import api

_DAY_S = 86_400


@get("/decisions", opt=rights.VIEWER)
async def decisions(
    history_query: HistoryQuery,
    job: JobName = None,
    task: TaskNumber = None,
    machine: MachineName = None,
    outcome: list[Outcome] | None = None,
    newest_first: bool = False,
) -> Response[list[api.DecisionRecord]]:
    """List placement decisions.

    They come oldest first, unless `newest_first` is set. Give a `job` and a `task` to get that task's whole history.
    """
    asked = history_query.selection(job=job, task=task, machine=machine, newest_first=newest_first)
    found = await history_query.read(history.listed, asked, [each.value for each in outcome or ()])
    rows = [why.decision_record(each, history_query.viewer) for each in found]
    return history_query.reply(api.DecisionRecord, rows, [(each.at, each.seq) for each in found])


@get("/occupancy", opt=rights.VIEWER | rights.SHOWS_MACHINES)
async def stays(
    history_query: HistoryQuery, machine: MachineName = None, job: JobName = None, task: TaskNumber = None
) -> Response[list[api.Occupancy]]:
    """List which tasks were on which machines during a period. The rows are in order of arrival."""
    found = await history_query.read(occupancy.ranges, history_query.selection(job=job, task=task, machine=machine))
    cursors = [(each.opened, each.assignment) for each in found]
    return history_query.reply(api.Occupancy, list(map(history_rows.occupancy, found)), cursors)


@get("/neighbours", opt=rights.CELL_VIEWER)
async def neighbours(history_query: HistoryQuery, machine: MachineName = None) -> Response[list[api.Neighbour]]:
    """List the jobs of other namespaces that shared a machine with `namespace`."""
    if not (asked := history_query.selection(machine=machine)).namespaces:
        raise invalid("name the namespace whose neighbours are wanted")
    found = await history_query.read(occupancy.neighbours, *asked.namespaces, structs.replace(asked, namespaces=None))
    return history_query.reply(api.Neighbour, list(map(history_rows.neighbour, found.values())), list(found))


@get("/preemptions", opt=rights.VIEWER)
async def preemptions(
    history_query: HistoryQuery, job: JobName = None, task: TaskNumber = None, machine: MachineName = None
) -> Response[list[api.PreemptionRecord]]:
    """List preemptions, each with its cause, the notice promised and the notice given."""
    found = await history_query.read(history.preemptions, history_query.selection(job=job, task=task, machine=machine))
    rows = [history_rows.preemption(each, release, history_query.viewer) for each, release in found]
    return history_query.reply(api.PreemptionRecord, rows, [(each.at, each.seq) for each, _ in found])


@get("/policies", opt=rights.VIEWER)
async def policies(history_query: HistoryQuery) -> Response[list[api.PolicyVersion]]:
    """List each version of each scoring policy, and when it was in use."""
    asked = history_query.selection()
    rows = [
        row
        for row in history_rows.policy_versions(await history_query.read(audit.terms))
        if asked.to_s is None or row.live_from.timestamp() <= asked.to_s
        if row.live_until is None or row.live_until.timestamp() >= (asked.from_s or 0)
    ]
    return history_query.reply(api.PolicyVersion, rows[asked.skipped :])


@get("/changes", opt=rights.VIEWER)
async def changes(
    history_query: HistoryQuery, token: ShortText = None, subject: ShortText = None, action: ShortText = None
) -> Response[list[api.ChangeRecord]]:
    """List the audit log of changes, sign-ins, `exec` and refused requests. `token` names a token or a person."""
    if action:
        try:
            check_action(action)
        except ValueError as error:
            raise invalid(str(error)) from None
    found = await history_query.read(audit.audit_entries, history_query.selection(), token, subject, action)
    rows = [history_rows.change(each, history_query.viewer) for each in found]
    return history_query.reply(api.ChangeRecord, rows, [(each.at, each.seq) for each in found])


@get("/unmet", opt=rights.VIEWER)
async def unmet_demand(history_query: HistoryQuery, leader: Leader) -> Response[list[api.UnmetDemand]]:
    """List the demand that waited or was refused, by region, zone, shape and reason.

    Without `from`, the period is one day.
    """
    if (asked := history_query.selection()).from_s is None:
        asked = structs.replace(asked, from_s=(asked.to_s or leader.wall_s) - _DAY_S)
    ago_s = None if asked.to_s is None else leader.wall_s - asked.to_s
    waiting = await leader.ask(lambda cell: unmet.waiting_now(cell, asked.namespaces, for_at_least_s=ago_s))
    rows = unmet.report(await history_query.read(history.unmet, asked), waiting, history_query.viewer)
    return history_query.reply(api.UnmetDemand, rows[asked.skipped :])


@get("/metering", opt=rights.VIEWER)
async def metering(history_query: HistoryQuery, leader: Leader) -> Response[list[api.MeteredUse]]:
    """Sum the resource-hours that tasks requested, by namespace and purchase option."""
    found = await history_query.read(occupancy.metered, history_query.selection(), leader.wall_s)
    return history_query.reply(api.MeteredUse, list(map(history_rows.metered, found)))


@get("/extent", opt=rights.VIEWER)
async def extent(history_query: HistoryQuery) -> api.Extent:
    """Get the time from which the history is complete."""
    return api.Extent(whole_from=as_datetime(await history_query.read(retention.whole_from)))


@get("/verify", opt=rights.OPERATOR, media_type="application/x-ndjson")
async def verify(
    leader: Leader,
    verifier: ReplayRunner,
    caller: Credential,
    start: From = None,
    end: To = None,
    policy: ShortText = None,
) -> Stream:
    """Replay past decisions, and stream any differences from the recorded ones.

    Give `policy` to replay with another scoring policy. Each line is a `Verification`, and the last line has `done`
    set.
    """
    from_s, to_s = span_of(start, end, leader.wall_s)
    chosen = None if policy is None else parse_policy(policy, leader.policies)
    last = await leader.ask(lambda cell: cell.counters.decision)
    return Stream(verifier.start(caller, ReplayRequest(last, from_s, to_s, chosen)))


router = Router(
    "/v1/history",
    route_handlers=[
        decisions,
        stays,
        neighbours,
        preemptions,
        policies,
        changes,
        unmet_demand,
        metering,
        extent,
        verify,
    ],
    dependencies={"history_query": Provide(open_query)},
)
