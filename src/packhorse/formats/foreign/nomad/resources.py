"""Converts a task's resources and devices."""

import re

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Amount, Program
from packhorse.formats.foreign.importing.report import USUAL_MHZ_PER_CORE, ImportOptions
from packhorse.formats.foreign.nomad.placement import read_affinity, rules_of
from packhorse.formats.schema.scalars import SIZE
from packhorse.model.quantities import MIB

_USUAL_MHZ, _USUAL_MIB = 100, 300


def read_resources(builder: JobBuilder, program: Program, options: ImportOptions) -> None:
    resources = program.source["resources"]
    if cores := resources["cores"].number():
        program.cpu_milli = Amount(cores * 1000)
        resources["cores"].assume("this much CPU, on cores that are not its own")
    else:
        mhz, per_core = resources["cpu"].number(_USUAL_MHZ), options.mhz_per_core or USUAL_MHZ_PER_CORE
        program.cpu_milli = Amount(-(-mhz * 1000 // per_core))
        if not (resources["cpu"] and options.mhz_per_core):
            resources["cpu"].assume(f"{mhz:,} MHz, at {per_core:,} MHz to a core; --mhz-per-core says otherwise")
    memory, most = resources["memory"].number(_USUAL_MIB), resources["memory_max"].number(least=-1)
    program.memory_bytes = Amount(memory * MIB, 0 if most < 0 else max(memory, most) * MIB)
    if not resources["memory"]:
        resources["memory"].assume(f"Nomad's {_USUAL_MIB}Mi")
    for each in (each for named in resources["device"].fields() for each in named.one_or_more()):
        _read_device(builder, each)


def _read_device(builder: JobBuilder, device: Entry) -> None:
    """Convert a device, whose name is TYPE, VENDOR/TYPE or VENDOR/TYPE/MODEL."""
    steps, count = device.key.split("/", 2), device["count"].number(1, 1)
    if steps[min(1, len(steps) - 1)] != "gpu":
        device.give_up("the only devices that Packhorse gives out are GPUs")
    builder.set("resources.gpu", builder.get("resources.gpu", 0) + count, device)
    builder.set("resources.gpu_model", steps[2:], device)
    for constraint in device["constraint"].one_or_more():
        attribute, op = constraint["attribute"].text(), constraint["operator"].text("=")
        if attribute == "${device.attr.memory}" and op in (">=", ">"):
            least = constraint["value"].parsed(lambda text: SIZE.parse(re.sub("^k", "K", text)), 0) + MIB * (op == ">")
            builder.set("resources.gpu_memory", SIZE.spell(least), constraint)
        elif attribute == "${device.model}":
            for test in rules_of(constraint):
                builder.add("constraints", test, constraint)
        else:
            constraint.refuse("a GPU can be chosen by ${device.model}, or by ${device.attr.memory} with >=")
    for affinity in device["affinity"].one_or_more():
        if affinity["attribute"].text() == "${device.model}":
            read_affinity(builder, affinity)
        else:
            affinity.drop("a GPU can be preferred only by ${device.model}")
