"""The kinds of object that run pods, each as a job."""

import math
from collections.abc import Callable

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.writing import write_out
from packhorse.formats.foreign.kubernetes.objects import Object, Objects, selects
from packhorse.formats.foreign.kubernetes.pods import read_pod
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.quantities import LONGEST_DURATION_S, format_duration

_OVERLAP = {"Allow": "queue", "Forbid": "skip", "Replace": "replace"}


def convert_workload(workload: Object, objects: Objects) -> None:
    name = workload.entry["metadata"]["name"]
    draft = JobBuilder(workload.name or name.required(), name, workload.namespace)
    if not name:
        workload.entry["metadata"]["generateName"].assume(f"the name {draft.name}; `run --again` runs it afresh")
    given: dict[str, str] = {}
    template = KINDS[workload.kind](draft, workload.entry, given)
    read_pod(draft, workload, objects, template, given)
    labels = template["metadata"]["labels"].pairs()
    for each in workload.entry["metadata"]["labels"].fields():
        if labels.get(each.key) == each.peek():
            each.skip()
    if draft.kind == "batch" and len(template["spec"]["containers"].one_or_more()) > 1:
        draft.main.source.assume("the task is done when this container is, and fails if another ends first")
    for budget in objects.selecting("PodDisruptionBudget", labels, workload):
        if selects(budget.entry["spec"]["selector"], labels):
            _read_budget(draft, budget.entry["spec"])
    write_out(draft)


def _replica_set(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    spec = entry["spec"]
    draft.set_replicas(spec["replicas"].number(1, most=MAX_REPLICAS))
    return _lasting(draft, spec)


def _lasting(draft: JobBuilder, spec: Entry) -> Entry:
    spec.skip("selector")
    spec["template"]["spec"].skip("restartPolicy")
    if soak_s := spec["minReadySeconds"].number():
        draft.set("update.soak", format_duration(soak_s))
    return spec["template"]


def _deployment(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    template, spec = _replica_set(draft, entry, given), entry["spec"]
    replicas, strategy = draft.replicas, spec["strategy"]
    if strategy["type"].choice(("RollingUpdate", "Recreate"), "RollingUpdate") == "Recreate":
        draft.set_allowance(0, max(replicas, 1))
    else:
        _roll(draft, strategy["rollingUpdate"], replicas)
    if (deadline_s := spec["progressDeadlineSeconds"].number(600, 1)) != 600:
        draft.set("update.deadline", format_duration(min(deadline_s, LONGEST_DURATION_S)))  # 2**31 - 1 means none
    return template


def _roll(draft: JobBuilder, rolling: Entry, replicas: int) -> None:
    """Surge rounds up, and unavailability down."""
    surge = _share(rolling["maxSurge"], replicas, math.ceil, 25)
    unavailable = _share(rolling["maxUnavailable"], replicas, math.floor, 25)
    if (surge, unavailable) != (1, 0) or rolling["maxUnavailable"]:
        draft.set_allowance(surge, unavailable)


def _share(source: Entry, whole: int, rounded: Callable[[float], int], usual_percent: int = 0) -> int:
    text = source.text(f"{usual_percent}%")
    if text.endswith("%") and text[:-1].isascii() and text[:-1].isdecimal() and len(text) < 7:
        return rounded(whole * int(text[:-1]) / 100)
    return source.number(most=MAX_REPLICAS)


def _stateful_set(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    template, spec = _replica_set(draft, entry, given), entry["spec"]
    replicas, strategy = draft.replicas, spec["updateStrategy"]
    spec.skip("serviceName")
    if replicas > 1:
        spec["serviceName"].drop(f"a task has no address of its own, so {draft.name}-0.SERVICE:PORT does not reach it")
    draft.set("stateful", True)
    draft.set("at_most_once", True)  # as there, a task is not replaced while it may be running
    draft.set_allowance(0, _share(strategy["rollingUpdate"]["maxUnavailable"], replicas, math.ceil) or 1)
    _rolls_by_itself(strategy)
    if 0 < (partition := strategy["rollingUpdate"]["partition"].number()) < replicas:
        draft.merge("update", {"canary": replicas - partition, "promote": "manual"})
    elif partition:
        strategy["rollingUpdate"]["partition"].drop("a new version reaches at least one task")
    if spec["podManagementPolicy"].text("OrderedReady") == "OrderedReady" and replicas > 1:
        spec["podManagementPolicy"].assume("its tasks start together, and not one after another")
    return template


def _daemon_set(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    draft.set("kind", "system")
    strategy = entry["spec"]["updateStrategy"]
    _rolls_by_itself(strategy)
    strategy["rollingUpdate"].drop("a system job is updated one machine at a time")
    return _lasting(draft, entry["spec"])


def _rolls_by_itself(strategy: Entry) -> None:
    if strategy["type"].choice(("RollingUpdate", "OnDelete"), "RollingUpdate") == "OnDelete":
        strategy["type"].drop("a new version replaces the old by itself")


def _job(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    spec = entry["spec"]
    draft.set("kind", "batch")
    parallelism = spec["parallelism"].number(1, most=MAX_REPLICAS)
    draft.set_replicas(replicas := spec["completions"].number(parallelism, most=MAX_REPLICAS))
    if spec["suspend"].flag() or not parallelism:
        (spec["suspend"] or spec["parallelism"]).refuse("this job is held back, and here it would start; remove this")
    if parallelism < replicas:
        draft.set("parallelism", parallelism)
    draft.set("retries", retries := spec["backoffLimitPerIndex"].number(spec["backoffLimit"].number(6)))
    if replicas > 1 and retries and not spec["backoffLimitPerIndex"]:
        spec["backoffLimit"].assume(f"{retries} retries for each task, and not for all together")
    if deadline_s := spec["activeDeadlineSeconds"].number():
        draft.set("max_runtime", format_duration(min(deadline_s, LONGEST_DURATION_S)))
        spec["activeDeadlineSeconds"].assume("it limits each attempt, and not the whole job")
    if spec["completionMode"].choice(("Indexed", "NonIndexed"), "NonIndexed") == "Indexed":
        given["JOB_COMPLETION_INDEX"] = "${PACKHORSE_TASK}"
    spec.skip("selector", "manualSelector")
    spec["template"]["spec"].skip("restartPolicy")
    return spec["template"]


def _cron_job(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    spec = entry["spec"]
    template, cron, zone = _job(draft, spec["jobTemplate"], given), spec["schedule"].required(), spec["timeZone"].text()
    if cron.startswith(("TZ=", "CRON_TZ=")):
        zone, _, cron = cron.partition("=")[2].partition(" ")
    if not zone:
        spec["timeZone"].assume("the schedule is in UTC")
    if spec["suspend"].flag():
        spec["suspend"].refuse("this schedule is suspended, and here it would run; remove this")
    if (policy := spec["concurrencyPolicy"].choice(_OVERLAP, "Allow")) == "Allow":
        spec["concurrencyPolicy"].assume("a run waits for the last to end, since runs never overlap")
    cron = cron.replace("?", "*").replace("@midnight", "@daily").replace("@annually", "@yearly")
    draft.set("schedule", {"cron": cron, "time_zone": zone or "UTC", "overlap": _OVERLAP[policy]}, spec["schedule"])
    return template


def _pod(draft: JobBuilder, entry: Entry, given: dict[str, str]) -> Entry:
    policy = entry["spec"]["restartPolicy"]
    if policy.choice(("Always", "OnFailure", "Never"), "Always") != "Always":
        draft.set("kind", "batch")
    if policy.text() == "OnFailure":
        draft.set("retries", 6)
        policy.assume("6 retries")
    if group := entry["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"]:
        group.note(
            "not carried over: each pod starts by itself; to start together, make them one job with `gang: true`"
        )
    return entry


def _read_budget(draft: JobBuilder, spec: Entry) -> None:
    """A job has one allowance for updates and drains alike, so it is the stricter of the two."""
    if draft.kind != "service":
        spec.drop("only a service has an allowance for disruption")
        return
    replicas = draft.replicas
    if spec["maxUnavailable"]:
        allowed = _share(spec["maxUnavailable"], replicas, math.ceil)
    else:
        allowed = max(replicas - _share(spec["minAvailable"], replicas, math.ceil), 0)
    draft.set_allowance(draft.get("update.max_surge", 1), min(allowed, draft.get("update.max_unavailable", 0)))
    down = draft.get("update.max_unavailable")
    spec.assume(f"at most {down} of {draft.name}'s tasks are down, in updates and drains alike")


# Each fills in what is its own, and returns the pod's template.
KINDS: dict[str, Callable[[JobBuilder, Entry, dict[str, str]], Entry]] = {
    "Deployment": _deployment,
    "ReplicaSet": _replica_set,
    "ReplicationController": _replica_set,
    "StatefulSet": _stateful_set,
    "DaemonSet": _daemon_set,
    "Job": _job,
    "CronJob": _cron_job,
    "Pod": _pod,
}
