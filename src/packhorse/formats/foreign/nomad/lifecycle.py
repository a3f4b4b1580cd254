"""Converts the settings that say when a group runs, and how it is restarted, updated and stopped."""

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.priority import PRODUCTION_PRIORITY, Band
from packhorse.model.quantities import format_duration

_USUAL_PRIORITY = 50


def read_kind(builder: JobBuilder, job: Entry, group: Entry) -> None:
    kind = job["type"].choice(("service", "batch", "system", "sysbatch"), "service")
    if kind == "sysbatch":
        job["type"].refuse("Packhorse has no sysbatch jobs; make it a batch job with a count and distinct_hosts")
    elif kind != "service":
        builder.set("kind", kind)
    if job["parameterized"].is_given:
        job["parameterized"].refuse(
            "Packhorse has no parameterized jobs; use variables, and `run --again --var` each time"
        )
    builder.set_replicas(group["count"].number(1, most=MAX_REPLICAS), group["count"])
    if (theirs := job["priority"].number(_USUAL_PRIORITY, 1, 100)) != _USUAL_PRIORITY:
        ours = (Band.BATCH.lowest if kind == "batch" else PRODUCTION_PRIORITY) + theirs - _USUAL_PRIORITY
        builder.set("priority", ours)
        job["priority"].assume(f"priority {ours}")
    if job["periodic"].is_given:
        _read_periodic(builder, job["periodic"])


def _read_periodic(builder: JobBuilder, periodic: Entry) -> None:
    source = periodic["crons"] or periodic["cron"]
    if len(crons := source.texts()) != 1:
        source.give_up("a job has one schedule; keep one, and make a job for each other")
    if not periodic["enabled"].flag(default=True):
        periodic["enabled"].refuse("this schedule is turned off, and here it would run; remove this")
    if not (skips := periodic["prohibit_overlap"].flag()):
        periodic["prohibit_overlap"].assume("a run waits for the last to end, since runs never overlap")
    fields = crons[0].replace("?", "*").split()
    # A sixth field is the year, and a seventh puts seconds first.
    fields = fields[1:] if len(fields) == 7 and fields[0] == "0" else fields
    cron = " ".join(fields[:5] if fields[5:] == ["*"] else fields).replace("@annually", "@yearly")
    schedule = {"cron": cron, "time_zone": periodic["time_zone"].text("UTC"), "overlap": "skip" if skips else "queue"}
    builder.set("schedule", schedule, source)


def read_lifecycle(builder: JobBuilder, job: Entry, group: Entry) -> None:
    """Add the restart, update and shutdown settings to a job that already has its programs."""
    main = builder.main.source
    if builder.kind == "batch":
        source = main["restart"]["attempts"] or group["restart"]["attempts"]
        builder.set("retries", source.number(3), source)
        if not source:
            source.assume("Nomad's 3 retries")
    elif builder.kind == "service" and (job["update"] or group["update"]):
        _read_update(builder, job["update"], group["update"])
    elif builder.kind == "service":
        builder.set_allowance(0, 1)
    for field, sources in (
        ("stop_grace", [each.source["kill_timeout"] for each in builder.programs]),
        ("stop_delay", [group["shutdown_delay"], main["shutdown_delay"]]),
        (
            "lost_after",
            [group["disconnect"]["lost_after"], group["max_client_disconnect"]] if builder.kind != "system" else [],
        ),
    ):
        if seconds := max((each.seconds() for each in sources), default=0):
            builder.set(field, format_duration(seconds), next(each for each in sources if each))


def _read_update(builder: JobBuilder, of_job: Entry, of_group: Entry) -> None:
    """Convert `update` blocks. Nomad stops a task before it starts the next, so only canaries count as surge."""

    def field(name: str) -> Entry:
        if of_group[name]:
            of_job.skip(name)
        return of_group[name] or of_job[name]

    canary = field("canary").number(most=MAX_REPLICAS)
    builder.set_allowance(canary, field("max_parallel").number(1, most=MAX_REPLICAS) or max(builder.replicas, 1))
    promotes_itself = field("auto_promote").flag()
    if canary:
        builder.set("update.canary", canary)
        builder.set("update.promote", "auto" if promotes_itself else "manual")
    builder.set("update.auto_revert", field("auto_revert").flag())
    for ours, theirs in (("soak", "min_healthy_time"), ("deadline", "progress_deadline")):
        if seconds := field(theirs).seconds():
            builder.set(f"update.{ours}", format_duration(seconds), field(theirs))
