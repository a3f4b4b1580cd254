"""Reads descriptions of machines that do not exist, for scenarios and what-ifs."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from packhorse.formats.jobfile.containers import IMAGE
from packhorse.formats.schema import scalars
from packhorse.formats.schema.problems import InvalidInputError, invalid
from packhorse.formats.schema.scalars import (
    BANDWIDTH,
    CPU,
    SIZE,
    WORD,
    whole_number,
)
from packhorse.formats.schema.shapes import Field, ListOf, MapOf, Record, Scalar
from packhorse.formats.schema.text import read_text
from packhorse.formats.schema.tree import from_data, from_yaml
from packhorse.model.machine import MAX_GPUS, MAX_LABELS, Driver, MachineSpec
from packhorse.model.names import JOB_NAME, LABEL_NAME, MACHINE_NAME
from packhorse.model.quantities import MIB, TIB
from packhorse.model.taint import Taint

MAX_MACHINES = 100_000
TAINTS = ListOf(Scalar(Taint.parse, str, "KEY[=VALUE][:EFFECT]"), MAX_LABELS, or_one=True)


class ScenarioMachine(MachineSpec, frozen=True, kw_only=True):
    """A simulated machine."""

    images: tuple[str, ...] = ()  # the images that it has cached at the start


def _machines(name: str, count: int | None = None, ports: int = 12_000, **facts: Any) -> list[ScenarioMachine]:
    usual: dict[str, Any] = {
        "disk_bytes": TIB,
        "network_bps": 10**10,
        "arch": "amd64",
        "os": "linux",
        "drivers": tuple(Driver),
    }
    spec = ScenarioMachine(name=name, last_port=19_999 + ports, **usual | facts)
    return [spec] if count is None else [structs.replace(spec, name=f"{name}-{number}") for number in range(count)]


MACHINES = ListOf(
    Record(
        _machines,
        {
            "name": Field(
                scalars.name(MACHINE_NAME),
                "The name. With `count`, the names are NAME-0, NAME-1, and so on.",
                required=True,
            ),
            "count": Field(whole_number(0, MAX_MACHINES), "The number of identical machines."),
            "cpu": Field(CPU, "The cores that tasks may use.", "cpu_milli", required=True),
            "memory": Field(SIZE, "The memory that tasks may use.", "memory_bytes", required=True),
            "disk": Field(SIZE, "The disk that tasks may use.", "disk_bytes", default="`1Ti`"),
            "network": Field(BANDWIDTH, "The bandwidth that tasks may use.", "network_bps", default="`10Gbit`"),
            "ports": Field(whole_number(0, 45_000), "The number of dynamic ports."),
            "gpus": Field(whole_number(0, MAX_GPUS), "The number of GPUs."),
            "gpu_memory": Field(SIZE, "The memory of each GPU.", "gpu_memory_bytes"),
            **{
                key: Field(WORD, "An attribute that constraints can test.")
                for key in ("gpu_model", "region", "zone", "rack", "arch", "os")
            },
            "labels": Field(
                MapOf(scalars.name(LABEL_NAME), WORD, MAX_LABELS, "{disk: ssd}"),
                "More attributes that constraints can test.",
            ),
            "custom": Field(
                MapOf(scalars.name(LABEL_NAME), whole_number(0, 10**12), 16, "{licence: 4}"),
                "The amount of each custom resource.",
            ),
            "taints": Field(TAINTS, "Taints, each written as `KEY[=VALUE][:EFFECT]`."),
            "dedicated_to": Field(scalars.name(JOB_NAME), "The only namespace that may use the machine."),
            "images": Field(ListOf(IMAGE, 1000, or_one=True), "The images that the machine has cached."),
            "runtimes": Field(ListOf(WORD, MAX_LABELS, or_one=True), "The runtimes that containers may ask for."),
        },
    ),
    MAX_MACHINES,
    or_one=True,
)


def flatten(groups: tuple[list[ScenarioMachine], ...]) -> tuple[ScenarioMachine, ...]:
    return tuple(machine for group in groups for machine in group)


def read_machine_list(source: str, most: int) -> list[Any]:
    """Read machines from a file or from inline YAML in braces, and return them as written.

    They are validated here, on the client, so that problems are reported with their lines.
    """
    try:
        documents, problems = from_yaml(source if source.lstrip().startswith("{") else read_text(source, MIB))
        if problems:
            raise InvalidInputError(problems)
        nodes = [node for each in documents for node in (each.value if isinstance(each.value, list) else [each])]
        if not nodes:
            raise invalid("there is no machine here; write {name: big, cpu: 64, memory: 256Gi}")
        total = 0
        for node in nodes:
            _check_count(total := total + len(flatten(MACHINES.read(node))), most)
    except InvalidInputError as error:
        raise error.in_file(source) from None
    return [node.plain() for node in nodes]


def read_machine_documents(documents: Sequence[object], most: int) -> list[MachineSpec]:
    specs: dict[str, MachineSpec] = {}
    for document in documents:
        for spec in flatten(MACHINES.read(from_data(document))):
            if specs.setdefault(spec.name, spec) is not spec:
                raise invalid(f"two machines are named {spec.name}; rename one")
        _check_count(len(specs), most)
    return list(specs.values())


def _check_count(machines: int, most: int) -> None:
    if machines > most:
        raise invalid(f"{machines:,} machines are over the limit of {most:,}; give fewer, or a lower count")
