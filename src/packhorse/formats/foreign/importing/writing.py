"""Writes a finished draft out as a job file would have it."""

from collections.abc import Callable

from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.names import plain_name
from packhorse.formats.foreign.importing.programs import Amount, Program, together
from packhorse.formats.foreign.importing.report import Converted
from packhorse.formats.schema.scalars import CPU, SIZE, UNLIMITED
from packhorse.formats.schema.shapes import Scalar
from packhorse.model.job import DEFAULT_NAMESPACE, Resources
from packhorse.model.parts import MAIN, PartRole
from packhorse.model.quantities import MIB


def write_out(draft: JobBuilder) -> None:
    """Adds it to the report's jobs."""
    _write_programs(draft)
    _write_resources(draft)
    _write_data(draft)
    _write_ports(draft)
    if draft.kind == "service" and draft.replicas > 1:
        # Elsewhere no replica waits for a better spread unless its file says so. GPU jobs have none over zones.
        usual = ("host",) if draft.get("resources.gpu") else ("host", "zone")
        draft.set("spread", dict.fromkeys(usual, "prefer") | draft.get("spread", {}))
    if draft.namespace not in ("", DEFAULT_NAMESPACE):
        draft.source.note(f"needs: the namespace {draft.namespace}")
    draft.source.report.jobs.append(Converted(draft.document, draft.source.place(), draft.origins, draft.data.held))


def _write_programs(draft: JobBuilder) -> None:
    main = draft.main
    for name, value in {"image": main.image, **main.command_fields(), "env": main.env}.items():
        draft.set(name, value, main.source)
    if main.image:
        draft.set("container.user", main.user, main.source)
        if any(each.entrypoint and not (each.user and draft.get("container.workdir")) for each in draft.programs):
            draft.set("container.image_defaults", True)
    else:
        main.source.note("needs: the grant process")
    last_step = max((at for at, each in enumerate(draft.programs) if each.role is PartRole.INIT), default=0)
    for at, each in enumerate(draft.programs):
        if each is not main:
            _write_part(draft, each, is_early=each.role is PartRole.SIDECAR and at < last_step)
    if len(draft.programs) > 1 and (main.env or draft.data.secrets):
        main.source.assume("this is the main part; the others see its variables, and all see the same secrets")


def _write_part(draft: JobBuilder, program: Program, *, is_early: bool) -> None:
    name = plain_name(program.name)
    part = {"name": f"{name}-part" if name == MAIN else name, "image": program.image, **program.command_fields()}
    more = {"env": program.env, "user": program.user, "ready": program.ready, "early": is_early}
    fields = {key: value for key, value in (part | more).items() if value}
    draft.add("init" if program.role is PartRole.INIT else "sidecars", fields, program.source)


def _write_resources(draft: JobBuilder) -> None:
    others, usual = draft.document.pop("resources", {}), Resources()
    _write_amount(draft, "cpu", CPU, draft.cpu_milli, lambda each: each.cpu_milli, Amount(1, 10), usual.cpu_milli)
    least = Amount(MIB, MIB)
    _write_amount(draft, "memory", SIZE, draft.memory_bytes, lambda each: each.memory_bytes, least, usual.memory_bytes)
    draft.merge("resources", others)


def _write_amount(
    draft: JobBuilder,
    name: str,
    shape: Scalar,
    stated: Amount | None,
    of: Callable[[Program], Amount],
    least: Amount,
    usual: int,
) -> None:
    whole, source = stated or together(draft.programs, of), draft.main.source
    request, limit = (amount and max(amount, floor) for amount, floor in zip(whole, least, strict=True))
    if request:
        draft.set(f"resources.{name}", shape.spell(request), source)
    else:
        source.assume(f"a request of {shape.spell(min(limit or usual, usual))} {name}")
    implied = request if name == "memory" else 0  # the limit of a job file that states none
    if limit != implied:
        draft.set(f"limits.{name}", shape.spell(limit) if limit else UNLIMITED, source)
    for each in draft.programs:
        if of(each).limit not in (0, whole.limit):
            instead = shape.spell(limit) if limit else "which has none unless every part has one"
            each.source.note(f"not carried over: its own {name} limit; it has the task's, {instead}")


def _write_data(draft: JobBuilder) -> None:
    data = draft.data
    for name in ("files", "secrets", "volumes", "artifacts"):
        draft.set(name, getattr(data, name))
    for name, value in (("login", data.login), ("mounts", data.mounts), ("shared", data.shared())):
        draft.set(f"container.{name}", value)


def _write_ports(draft: JobBuilder) -> None:
    has_own_network = bool(draft.main.image) and not draft.has_host_network
    draft.set("ports", ports := draft.ports.document(has_own_network=has_own_network))
    if fixed := [str(each["host"]) for each in ports.values() if "host" in each]:
        draft.source.note(f"needs: the grant host-ports, for {', '.join(fixed)}; a machine holds one such task")
