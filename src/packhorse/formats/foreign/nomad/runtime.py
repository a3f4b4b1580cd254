"""Translates what Nomad substitutes when a task starts: its runtime variables and its node's attributes."""

import posixpath
import re
from collections.abc import Mapping

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.ports import ImportedPort
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.importing.rules import rule
from packhorse.model.job import port_variable
from packhorse.model.quantities import MIB

DIRECTORIES = {"NOMAD_TASK_DIR": "local", "NOMAD_ALLOC_DIR": "alloc", "NOMAD_SECRETS_DIR": "secrets"}
SCRATCH = "${PACKHORSE_SCRATCH}"

_ADDRESS, _MACHINE = "${PACKHORSE_ADDRESS}", "${PACKHORSE_MACHINE}"
_BUILT_INS = {
    **dict.fromkeys(("node.unique.name", "node.unique.id", "attr.unique.hostname"), _MACHINE),
    **dict.fromkeys(
        ("NOMAD_ALLOC_ID", "NOMAD_SHORT_ALLOC_ID"), "${PACKHORSE_JOB}-${PACKHORSE_TASK}-${PACKHORSE_ATTEMPT}"
    ),
    "attr.unique.network.ip-address": _ADDRESS,
    "NOMAD_ALLOC_INDEX": "${PACKHORSE_TASK}",
    "NOMAD_NAMESPACE": "${PACKHORSE_NAMESPACE}",
}
_PLATFORM = {"attr.kernel.name": ("os", "linux"), "attr.cpu.arch": ("arch", "amd64")}
_AT_THE_START = re.compile(r"\$\{(PACKHORSE|PORT)_")  # variables that are known only when a task starts
_REFERENCE = re.compile(r"\$\{([\w.-]+)\}")
_NOMAD_NAME = re.compile(r"NOMAD_\w+|(?:attr|node|meta)\..+")


def port_variables(ports: Mapping[str, ImportedPort], *, has_own_network: bool) -> dict[str, str]:
    built_ins: dict[str, str] = {}
    for label, port in ports.items():
        inner = f"${{{port_variable(port.name)}}}"
        outer = f"${{PACKHORSE_HOST_{port_variable(port.name)}}}" if has_own_network else inner
        address = f"{_ADDRESS}:{outer}"
        values = {"PORT": inner, "ALLOC_PORT": inner, "HOST_PORT": outer, "IP": _ADDRESS, "HOST_IP": _ADDRESS}
        for kind, value in (values | {"ADDR": address, "HOST_ADDR": address}).items():
            built_ins |= {f"NOMAD_{kind}_{each}": value for each in (label, label.replace("-", "_"))}
    return built_ins


def task_variables(job: str, group: str, task: Program) -> dict[str, str]:
    """Return Nomad's variables about the task, which must already have its resources."""
    return {
        **dict.fromkeys(("NOMAD_JOB_NAME", "NOMAD_JOB_ID", "JOB"), job),
        **dict.fromkeys(("NOMAD_GROUP_NAME", "TASKGROUP"), group),
        **dict.fromkeys(("NOMAD_TASK_NAME", "TASK"), task.name),
        "NOMAD_ALLOC_NAME": f"{job}.{group}[${{PACKHORSE_TASK}}]",
        "NOMAD_MEMORY_LIMIT": str(task.memory_bytes.request // MIB),
    }


class Runtime:
    """Expands the `${...}` references of one Nomad task, and resolves its paths."""

    def __init__(self, builder: JobBuilder, built_ins: Mapping[str, str], *, is_container: bool) -> None:
        self._builder = builder
        root = "" if is_container else SCRATCH
        self.built_ins = _BUILT_INS | {name: f"{root}/{each}" for name, each in DIRECTORIES.items()} | dict(built_ins)
        self.variables: dict[str, str] = {}  # the task's own variables
        self.secrets: set[str] = set()  # variables that hold secrets, which must not be copied into other values
        self._is_container = is_container

    def inside(self, path: str) -> str:
        """Return the program's path for one relative to the task's directory, which a container has at its root."""
        return f"/{path}" if self._is_container else path

    def own_path(self, source: Entry, usual: str = "") -> str:
        text = self.text(source) or usual or source.required()
        path = posixpath.normpath(text.removeprefix(SCRATCH).replace("../alloc", "alloc").lstrip("/"))
        if path.startswith(".."):
            source.give_up("this is outside the task's directory")
        return self.require_static(path, source)

    def text(self, source: Entry) -> str:
        """Expand references. A name that neither Nomad nor the task defines stays, as it may be meant for a shell."""

        def value(match: re.Match[str]) -> str:
            if match[1] in self.secrets:
                source.give_up(f"{match[1]} is a secret; let a shell read it as ${match[1]}, or make this a secret too")
            is_known = _NOMAD_NAME.fullmatch(match[1]) or match[1] in self.built_ins or match[1] in self.variables
            return self.value_of(match[1], source) if is_known else match[0]

        return _REFERENCE.sub(value, source.text())

    def static_text(self, source: Entry) -> str:
        """Expand a value that must be known before the task has a machine."""
        return self.require_static(self.text(source), source)

    @staticmethod
    def require_static(text: str, source: Entry) -> str:
        """Return `text`, after checking that it uses no variable that is known only when the task starts."""
        if _AT_THE_START.search(text):
            source.give_up("this is known only once the task has a machine; pass it in a variable or an argument")
        return text

    def value_of(self, name: str, source: Entry) -> str:
        if name in _PLATFORM:
            key, value = _PLATFORM[name]
            source.assume(f"{value} for ${{{name}}}, so it runs only on such machines")
            self._builder.add("constraints", rule(key, "==", value), source)
            return value
        if (found := (self.built_ins | self.variables).get(name)) is None:
            source.give_up(f"Packhorse has nothing for ${{{name}}}; write its value in, or pass that with --var")
        return found
