"""Converts a container's variables, and expands the `$(NAME)` references to them."""

import re
from typing import NamedTuple

from packhorse.formats.foreign.importing.data import file_text
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.kubernetes import quantities
from packhorse.formats.foreign.kubernetes.objects import Object, Objects
from packhorse.formats.foreign.kubernetes.values import keys_of, value_of
from packhorse.formats.schema.scalars import MAX_TEXT_BYTES

_REFERENCE = re.compile(r"\$\$|\$\(([^()$]*)\)")
_DOWNWARD_API = {
    "metadata.name": "${PACKHORSE_JOB}-${PACKHORSE_TASK}",
    "metadata.uid": "${PACKHORSE_NAMESPACE}-${PACKHORSE_JOB}-${PACKHORSE_TASK}-${PACKHORSE_ATTEMPT}",
    "metadata.namespace": "${PACKHORSE_NAMESPACE}",
    "spec.nodeName": "${PACKHORSE_MACHINE}",
    "status.hostIP": "${PACKHORSE_ADDRESS}",
    "metadata.labels['apps.kubernetes.io/pod-index']": "${PACKHORSE_TASK}",
    "metadata.annotations['batch.kubernetes.io/job-completion-index']": "${PACKHORSE_TASK}",
}


class _Secret(NamedTuple):
    foreign_name: str
    value: bytes | None
    source: Entry


class Environment:
    """The variables of one container. A later variable replaces an earlier one, and may refer to it."""

    def __init__(self, builder: JobBuilder, workload: Object, objects: Objects, template: Entry) -> None:
        self._builder = builder
        self._workload = workload
        self._objects = objects
        self._template = template
        self._values: dict[str, tuple[str, Entry] | _Secret] = {}
        self._lacking: set[str] = set()  # variables for which Packhorse has no value

    def read(self, program: Program, given: dict[str, str]) -> None:
        """Give `program` its variables. `given` holds those that Kubernetes itself would set."""
        container = program.source
        self._values = {name: (value, container) for name, value in given.items()}
        for each in container["envFrom"]:
            self._read_all(each)
        for variable in container["env"]:
            name = variable["name"].required()
            if variable["valueFrom"]:
                self._read_reference(name, variable["valueFrom"], program)
            else:
                self._read_value(name, variable["value"])
        for name, value in self._values.items():
            if isinstance(value, _Secret):
                self._builder.data.add_secret(*value, env=name)
            else:
                self._builder.set_variable(program, name, *value)

    def words(self, source: Entry) -> list[str]:
        """Return a command's words with their references expanded. A reference to a secret is refused."""
        for each in source:
            if secrets := self._secrets_in(each.text()):
                way = f"let a shell read it: [sh, -c, 'exec PROGRAM \"${secrets[0]}\"']"
                each.refuse(f"{secrets[0]} is a secret, and arguments are public on a machine; {way}")
        return [self._expand(each) for each in source]

    def _read_all(self, source: Entry) -> None:
        kind, reference = (
            ("Secret", source["secretRef"]) if source["secretRef"] else ("ConfigMap", source["configMapRef"])
        )
        name, prefix, is_optional = reference["name"].required(), source["prefix"].text(), reference["optional"].flag()
        if holder := self._objects.find(kind, name, self._workload):
            for key in keys_of(holder):
                self._take(prefix + key, holder, key, source)
        elif is_optional:
            source.drop(f"the {kind} {name} is optional, and is not in these files")
        else:
            source.refuse(f"the keys of the {kind} {name} are unknown; give its file too, or name each key under `env`")

    def _read_value(self, name: str, source: Entry) -> None:
        """Read a literal value. A value that refers to a secret becomes a secret itself."""
        if not (secrets := self._secrets_in(source.text())):
            self._values[name] = self._expand(source), source
            return
        is_held = all(isinstance(each := self._values[key], _Secret) and each.value is not None for key in secrets)
        source.assume(f"{name} is a secret of its own, since it holds {', '.join(secrets)}")
        value = self._expand(source).encode() if is_held else None
        self._values[name] = _Secret(f"{self._builder.name}/{name}", value, source)

    def _read_reference(self, name: str, source: Entry, program: Program) -> None:
        if field := source["fieldRef"]:
            field.skip("apiVersion")
            self._read_field_ref(name, field["fieldPath"])
        elif field := source["resourceFieldRef"]:
            self._read_amount(name, field, program)
        elif source["secretKeyRef"] or source["configMapKeyRef"]:
            kind = "Secret" if source["secretKeyRef"] else "ConfigMap"
            self._read_key(name, kind, source["secretKeyRef"] or source["configMapKeyRef"])
        else:
            source.refuse("Packhorse cannot take a value from here; give `value`, a ConfigMap or a Secret")

    def _read_key(self, name: str, kind: str, source: Entry) -> None:
        holder_name, key, is_optional = source["name"].required(), source["key"].required(), source["optional"].flag()
        holder = self._objects.find(kind, holder_name, self._workload)
        if holder and value_of(holder, key) is not None:
            self._take(name, holder, key, source)
        elif is_optional:
            source.drop(f"it is optional, and these files have no {kind} {holder_name} with {key}")
        elif holder:
            source.refuse(f"the {holder} has no key {key}; add it")
        elif kind == "Secret":
            self._values[name] = _Secret(f"{holder_name}/{key}", None, source)
        else:
            source.refuse(f"the ConfigMap {holder_name} is not in these files; give its file too")

    def _take(self, name: str, holder: Object, key: str, source: Entry) -> None:
        value = value_of(holder, key) or b""
        if holder.kind == "Secret":
            self._values[name] = _Secret(f"{holder.name}/{key}", value, source)
        elif (text := file_text(value)) is None:
            source.refuse(f"{key} of the {holder} is not text of up to {MAX_TEXT_BYTES:,} bytes; mount it as a file")
        else:
            self._values[name] = text, source

    def _read_field_ref(self, name: str, source: Entry) -> None:
        path = source.required()
        if path == "status.podIP" and self._builder.has_host_network:
            path = "status.hostIP"
        if path in _DOWNWARD_API:
            self._values[name] = _DOWNWARD_API[path], source
        elif found := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
            self._values[name] = self._template["metadata"][found[1]][found[2]].text(), source
        else:
            self._lacking.add(name)
            source.drop(f"Packhorse has no {path}, so {name} is not set; others reach a task by its job's name")

    def _read_amount(self, name: str, source: Entry, program: Program) -> None:
        side, _, resource = source["resource"].required().partition(".")
        owner = source["containerName"].text(program.name)
        stated = next((each for each in self._builder.programs if each.name == owner), program).source["resources"]
        amount = (stated[side][resource] or stated["limits"][resource]).parsed(quantities.thousandths, 0)
        if amount or side == "requests":
            divisor = source["divisor"].parsed(quantities.thousandths, 0) or 1000
            self._values[name] = str(-(-amount // divisor)), source
        else:
            self._lacking.add(name)
            source.drop(f"with no limit it would be the node's size, so {name} is not set")

    def _secrets_in(self, text: str) -> list[str]:
        return [name for name in _REFERENCE.findall(text) if isinstance(self._values.get(name), _Secret)]

    def _expand(self, source: Entry) -> str:
        """Expand references. An unknown name stays as it is written, since it may be meant for a shell."""
        length = 0

        def value(match: re.Match[str]) -> str:
            nonlocal length
            if match[1] in self._lacking and match[1] not in self._values:
                source.give_up(f"{match[0]} would not be set; write a value in its place, such as 0.0.0.0 to listen on")
            if (found := self._values.get(match[1])) is None:
                return "$" if match[0] == "$$" else match[0]
            text = (found.value or b"").decode(errors="replace") if isinstance(found, _Secret) else found[0]
            if (length := length + len(text)) > MAX_TEXT_BYTES:
                source.give_up(f"with its variables, this is over the limit of {MAX_TEXT_BYTES:,} bytes")
            return text

        return _REFERENCE.sub(value, source.text())
