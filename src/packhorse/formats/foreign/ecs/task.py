"""Converts the settings of a task definition that apply to the whole task."""

import math
import re
from fractions import Fraction

from packhorse.formats.foreign.ecs.containers import UNITS_PER_CORE, read_containers
from packhorse.formats.foreign.ecs.service import read_constraints
from packhorse.formats.foreign.importing.data import refuse_volume
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Amount
from packhorse.formats.foreign.importing.rules import rule
from packhorse.model.quantities import GIB, MIB

_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?|\.[0-9]{1,9}"


def read_task(builder: JobBuilder, task: Entry) -> None:
    task.skip("family", "taskDefinitionArn", "revision", "status", "registeredAt", "registeredBy")
    task.skip("compatibilities", "requiresAttributes")
    mode = task["networkMode"].choice(("bridge", "awsvpc", "host", "none", "default"), "bridge")
    if mode == "host":
        builder.request_host_access("network", "host", task["networkMode"])
    elif mode == "none":
        task["networkMode"].drop("every task has a network")
    read_containers(builder, task["containerDefinitions"], is_bridged=mode in ("bridge", "default"))
    if cpu_milli := task["cpu"].parsed(_cpu, 0):
        builder.cpu_milli = Amount(cpu_milli, cpu_milli)
    if memory_bytes := task["memory"].parsed(_memory, 0):
        builder.memory_bytes = Amount(memory_bytes, memory_bytes)
    if size := task["ephemeralStorage"]["sizeInGiB"].number():
        builder.set("resources.disk", f"{size}Gi")
    if source := task["runtimePlatform"]["cpuArchitecture"]:
        builder.add("constraints", rule("arch", "==", source.choice(("X86_64", "ARM64"))), source)
    if (source := task["runtimePlatform"]["operatingSystemFamily"]).text("LINUX") != "LINUX":
        source.refuse("Packhorse runs only Linux containers")
    read_constraints(builder, task["placementConstraints"])
    volumes = {each["name"].required(): each for each in task["volumes"]}
    for program in builder.programs:
        for each in program.source["mountPoints"]:
            _mount(builder, each, volumes)
        if source := program.source["volumesFrom"]:
            source.drop("parts see the same mounts, but not the volumes that an image declares")


def _amount(text: str, unit: str, plain: Fraction, with_unit: int) -> int:
    if not (found := re.fullmatch(f"({_NUMBER}) ?({unit})?", text.strip(), re.IGNORECASE)):
        raise ValueError(f"expected a number, such as 1024 or 1 {unit}, but found {text[:40]!r}")
    return math.ceil(Fraction(found[1]) * (with_unit if found[2] else plain))


def _cpu(text: str) -> int:
    return _amount(text, "vCPU", Fraction(1000, UNITS_PER_CORE), 1000)


def _memory(text: str) -> int:
    return _amount(text, "GB", Fraction(MIB), GIB)


def _mount(builder: JobBuilder, mount: Entry, volumes: dict[str, Entry]) -> None:
    name, path = mount["sourceVolume"].required(), mount["containerPath"].required()
    is_writable = not mount["readOnly"].flag()
    if name not in volumes:
        mount["sourceVolume"].give_up(f"there is no volume {name}; add it under `volumes`")
    volume, docker = volumes[name], volumes[name]["dockerVolumeConfiguration"]
    remote = next(
        (each for each in volume.fields() if each.key.endswith("VolumeConfiguration") and each is not docker), None
    )
    if remote or volume["configuredAtLaunch"].flag():
        source = remote or volume["configuredAtLaunch"]
        refuse_volume(source.key, source)
    elif docker["driver"].text("local") != "local" or docker["driverOpts"]["type"]:
        kind = docker["driverOpts"]["type"].text(docker["driver"].text())
        refuse_volume(kind, docker)
    elif host := volume["host"]["sourcePath"].text():
        builder.data.add_mount(path, host, mount, writable=is_writable)
    elif docker["scope"].text() == "shared":
        docker.skip("autoprovision")
        docker["scope"].assume("each task has a volume of its own on its machine, which starts empty")
        builder.data.add_volume(path, name, mount, writable=is_writable)
    else:
        builder.data.add_shared(path, name, mount, writable=is_writable)
