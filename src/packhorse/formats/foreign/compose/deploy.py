"""Converts a service's resources, replicas, placement and update settings."""

import math
import re
from collections.abc import Callable
from fractions import Fraction

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Amount
from packhorse.formats.foreign.importing.report import ImportOptions
from packhorse.formats.foreign.importing.rules import rule
from packhorse.formats.schema.scalars import FACTOR
from packhorse.model.job import MAX_REPLICAS
from packhorse.model.quantities import MIB, format_duration, format_percent
from packhorse.model.rules import HOST

_NUMBER = r"([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})"
_ATTRIBUTES = {"node.hostname": HOST, "node.platform.os": "os", "node.platform.arch": "arch"}


def read_deploy(builder: JobBuilder, service: Entry, options: ImportOptions) -> None:
    deploy = service["deploy"]
    if builder.kind != "system":
        builder.set_replicas(deploy["replicas"].number(service["scale"].number(1), most=MAX_REPLICAS))
    _read_sizes(builder, service)
    _read_devices(builder, service, options)
    _read_placement(builder, deploy["placement"])
    if platform := service["platform"].text():
        for key, value in zip(("os", "arch"), platform.split("/"), strict=False):
            builder.add("constraints", rule(key, "==", value), service["platform"])
    if deploy["update_config"] and builder.kind == "service":
        _read_update(builder, deploy["update_config"])
    elif builder.kind == "service":
        builder.set_allowance(0, 1)  # as in Compose, the old task stops first


def _cores(text: str) -> int:
    if not re.fullmatch(_NUMBER, text.strip()):
        raise ValueError(f"{text[:40]!r} is not a number of cores; write one such as 0.5")
    return math.ceil(Fraction(text.strip()) * 1000)


def _size(text: str) -> int:
    """Parse a size. In Compose every unit is binary, whatever its case."""
    if not (found := re.fullmatch(rf"{_NUMBER} ?(?:([kmgtp])i?)?b?", text.strip().lower())):
        raise ValueError(f"{text[:40]!r} is not a size; write one such as 512m or 1.5g")
    if 0 < (size := int(Fraction(found[1]) * 1024 ** " kmgtp".index(found[2] or " "))) < MIB:
        raise ValueError(f"{text} is {size:,} bytes, too little to run in; did you mean {found[1]}m?")
    return size


def _read_sizes(builder: JobBuilder, service: Entry) -> None:
    limits, reserved = (service["deploy"]["resources"][side] for side in ("limits", "reservations"))
    builder.main.cpu_milli = _amount(reserved["cpus"], limits["cpus"] or service["cpus"], _cores)
    memory_limit = limits["memory"] or service["mem_limit"]
    builder.main.memory_bytes = _amount(reserved["memory"] or service["mem_reservation"], memory_limit, _size)
    if (processes := (limits["pids"] or service["pids_limit"]).number(least=-1)) > 0:
        builder.set("limits.processes", processes, service)


def _amount(request: Entry, limit: Entry, parse: Callable[[str], int]) -> Amount:
    most = limit.parsed(parse, 0)
    if most and not request:
        limit.assume("it is also the request")
    return Amount(request.parsed(parse, most), most)


def _read_devices(builder: JobBuilder, service: Entry, options: ImportOptions) -> None:
    def count(source: Entry) -> int:
        """Return the number of GPUs requested. A request without a count or a list means all of them."""
        if not source.is_text and source["device_ids"]:
            source["device_ids"].assume("as many GPUs as this, whichever are free")
            return len(source["device_ids"].texts())
        if (stated := source if source.is_text else source["count"]).text("all") not in ("all", "-1"):
            return stated.number()
        if options.all_gpus is None:
            stated.refuse("this asks for all of a machine's GPUs; say how many, with `count: N` or with --all-gpus N")
        return options.all_gpus or 0

    reserved = service["deploy"]["resources"]["reservations"]
    gpus = 0
    for device in (*reserved["devices"], *service["gpus"].one_or_more()):
        if not device.is_text:
            is_gpu = device.key == "gpus" or device["driver"].text() == "nvidia"
            if not ("gpu" in device["capabilities"].texts() or is_gpu):
                device.give_up("the only devices that Packhorse gives out are GPUs; write capabilities: [gpu]")
            device.skip("driver")
        gpus += count(device)
    for resource in reserved["generic_resources"]:
        spec = resource["discrete_resource_spec"]
        kind, value = spec["kind"].required(), spec["value"].number(1)
        if "gpu" in kind.lower():
            gpus += value
        else:
            builder.merge("resources.custom", {kind: value}, resource)
    builder.set("resources.gpu", gpus or None, service)


def _attribute(name: str, source: Entry) -> str:
    if found := re.fullmatch(r"(?:node|engine)\.labels\.(.+)", name):
        return found[1]
    return _ATTRIBUTES.get(name) or source.give_up(f"machines have no {name}; use node.hostname, or a label")


def _read_placement(builder: JobBuilder, placement: Entry) -> None:
    for constraint in placement["constraints"]:
        if not (found := re.fullmatch(r"\s*([^\s=!]+)\s*(==|!=)(.+)", constraint.text())):
            constraint.give_up("write ATTRIBUTE == VALUE or ATTRIBUTE != VALUE")
        if found[1] == "node.role":
            constraint.drop("masters run no tasks and all other machines are alike; to keep it to some, label them")
        else:
            key, value = _attribute(found[1], constraint), found[3].strip()
            builder.add("constraints", rule(key, found[2], value), constraint)
    if builder.kind != "system":
        for each in placement["preferences"]:
            builder.add("policy", {"spread": _attribute(each["spread"].required(), each)}, each)
        builder.set("max_per_machine", placement["max_replicas_per_node"].number() or None, placement)


def _read_update(builder: JobBuilder, update: Entry) -> None:
    at_once = update["parallelism"].number(1, most=MAX_REPLICAS) or max(builder.replicas, 1)
    if update["order"].choice(("stop-first", "start-first"), "stop-first") == "stop-first":
        builder.set_allowance(0, at_once)
    else:
        builder.set_allowance(at_once, 0)
    action = update["failure_action"].choice(("pause", "rollback", "continue"), "pause")
    builder.set("update.auto_revert", action == "rollback")
    if action == "continue":
        update["failure_action"].drop("an update that fails halts until `packhorse promote`")
    if update["monitor"]:
        builder.set("update.soak", format_duration(update["monitor"].seconds()))
    if source := update["max_failure_ratio"]:
        builder.set("update.max_error_rate", format_percent(100 * source.parsed(FACTOR.parse, 0.0)), source)
