"""Converts a container's probes into health and liveness checks."""

from typing import Any

from packhorse.formats.foreign.importing.checks import with_startup, with_timing
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program, literal
from packhorse.formats.foreign.kubernetes.network import port_of
from packhorse.model.parts import PartRole
from packhorse.model.quantities import format_duration


def read_probes(builder: JobBuilder, program: Program) -> None:
    container = program.source
    startup, readiness, liveness = (container[f"{each}Probe"] for each in ("startup", "readiness", "liveness"))
    if program.role is PartRole.MAIN:
        startup_s = _startup_s(startup) if startup else 0
        if source := readiness or startup:
            check = with_startup(_check(builder, source), startup_s + source["initialDelaySeconds"].number())
            builder.set("health", check, source)
        if liveness:
            waited = format_duration(startup_s + liveness["initialDelaySeconds"].number())
            builder.set("liveness", _check(builder, liveness) | {"startup": waited}, liveness)
        if startup and readiness:
            startup.drop(f"only its length counts, as {format_duration(startup_s)} for the other checks to first pass")
    elif startup and program.role is PartRole.SIDECAR:
        program.ready = with_startup(_check(builder, startup), _startup_s(startup))


def _startup_s(probe: Entry) -> int:
    return probe["initialDelaySeconds"].number() + _period_s(probe) * (probe["failureThreshold"].number() or 3)


def _period_s(probe: Entry) -> int:
    return probe["periodSeconds"].number() or 10


def _check(builder: JobBuilder, probe: Entry) -> dict[str, Any]:
    if probe["successThreshold"].number(1) > 1:
        probe["successThreshold"].drop("one success is enough")
    timeout_s, failures = probe["timeoutSeconds"].number() or 1, probe["failureThreshold"].number() or 3
    return with_timing(_action(builder, probe), _period_s(probe), timeout_s, failures)


def _action(builder: JobBuilder, probe: Entry) -> dict[str, Any]:
    if probe["exec"]:
        return {"command": literal(probe["exec"]["command"].texts(), builder.variables)}
    action = probe["httpGet"] or probe["tcpSocket"] or probe["grpc"]
    if not action:
        probe.give_up("a probe needs exec, httpGet, tcpSocket or grpc")
    check = {"port": port_of(builder, action["port"]).name}
    if action.key == "httpGet" and action["scheme"].text("HTTP") == "HTTP":
        return {"http": "/" + action["path"].text().removeprefix("/")} | check
    if action.key != "tcpSocket":
        action.skip()
        action.assume("a TCP check of its port, since checks speak neither TLS nor gRPC")
    return check
