"""A job that is being put together from another system's file."""

from collections.abc import Callable
from typing import Any

from packhorse.formats.importing.data import Data
from packhorse.formats.importing.entry import Entry, Unknown
from packhorse.formats.importing.names import job_name, plain_name
from packhorse.formats.importing.ports import Ports
from packhorse.formats.importing.programs import Amount, Program, together
from packhorse.formats.importing.report import Converted
from packhorse.formats.problems import Problem
from packhorse.formats.scalars import CPU, SIZE, UNLIMITED
from packhorse.formats.shapes import Scalar
from packhorse.model.job import DEFAULT_NAMESPACE, Resources
from packhorse.model.names import JOB_NAME, VARIABLE_NAME
from packhorse.model.parts import MAIN, Role
from packhorse.model.quantities import MIB
from packhorse.model.rules import HOST

_GRANTS = {"network": "host-network", "privileged": "privileged"}
_OURS = ("PACKHORSE_", "CUDA_VISIBLE_DEVICES")


class Draft:
    def __init__(self, name: str, source: Entry, namespace: str = "") -> None:
        self.source, self.name, self.namespace = source, job_name(name, source), namespace and plain_name(namespace)
        self.programs: list[Program] = []  # in the order that they start; one is the main part
        self.ports, self.data = Ports(source), Data(self.namespace or None)
        self.cpu_milli: Amount | None = None  # these two, if the task's are not the sum of its programs'
        self.memory_bytes: Amount | None = None
        self._document: dict[str, Any] = {"name": self.name}
        self._origins: dict[str, Problem] = {}
        self.set("namespace", self.namespace or None)

    @property
    def main(self) -> Program:
        return next(each for each in self.programs if each.role is Role.MAIN)

    @property
    def kind(self) -> str:
        return str(self.get("kind", "service"))

    def get(self, path: str, default: Any = None) -> Any:
        found = self._document
        for step in path.split("."):
            if step not in found:
                return default
            found = found[step]
        return found

    def set(self, path: str, value: Any, source: Entry | None = None) -> None:
        """By a dotted path. None and what is empty are left out. A fault in the value is laid at `source`."""
        if value not in (None, "", [], {}):
            *steps, last = path.split(".")
            parent = self._document
            for step in steps:
                parent = parent.setdefault(step, {})
            parent[last] = value
            if source is not None:
                self._origins[path] = source.place()

    def add(self, path: str, value: Any, source: Entry) -> None:
        """To a list."""
        if value not in (values := self.get(path, [])):
            self._origins[f"{path}[{len(values)}]"] = source.place()
            self.set(path, [*values, value])

    def allow(self, surge: int, unavailable: int) -> None:
        """In an update. One of the two must be possible."""
        self.set("update.max_surge", surge)
        self.set("update.max_unavailable", unavailable or int(not surge))

    def add_alias(self, name: str, source: Entry) -> None:
        if not JOB_NAME.allows(name := name.lower()):
            source.note(f"not carried over: a job can be reached only by a name of {JOB_NAME.wording}")
        elif name != self.name:
            self.add("aliases", name, source)

    def prefer_spread(self, attribute: str, source: Entry) -> None:
        if self.kind == "system":
            source.drop("a system job runs on every machine")
        elif attribute in (HOST, "zone", "rack"):
            self.set(f"spread.{'host' if attribute == HOST else attribute}", "prefer", source)
        else:
            self.add("policy", {"spread": attribute}, source)

    def rival_for(self, thing: str) -> str | None:
        """The job of its namespace that already has what only one can. If there is none, this one takes it."""
        owner = self.source.report.owner(self.namespace or DEFAULT_NAMESPACE, thing, asking=self.name)
        return None if owner == self.name else owner

    def ask_of_host(self, power: str, value: str | bool, source: Entry) -> None:
        self.set(f"container.{power}", value, source)
        source.note(f"needs: the grant {_GRANTS[power]}" + ", and holds for all parts" * (len(self.programs) > 1))

    def set_variable(self, program: Program, name: str, value: str, source: Entry) -> None:
        if isinstance(value, Unknown):
            source.refuse(value)
        elif name.startswith(_OURS):
            source.note(f"not carried over: Packhorse sets {name}")
        elif not VARIABLE_NAME.allows(name):
            source.note(f"not carried over: a variable's name has {VARIABLE_NAME.wording}")
        else:
            program.env[name] = value

    def set_workdir(self, program: Program, source: Entry) -> None:
        if program.role is Role.MAIN:
            self.set("container.workdir", source.text(), source)
        elif source:
            source.refuse("only a task's main part has a working directory of its own; `cd` in the command instead")

    @property
    def variables(self) -> list[str]:
        return [name for each in self.programs for name in each.env]

    def finish(self) -> None:
        """Adds it to the report's jobs."""
        self._write_programs()
        self._write_resources()
        self._write_data()
        self._write_ports()
        if self.kind == "service" and self.get("replicas", 1) > 1:
            # Elsewhere no replica waits for a better spread unless its file says so. GPU jobs have none over zones.
            usual = ("host",) if self.get("resources.gpu") else ("host", "zone")
            self.set("spread", dict.fromkeys(usual, "prefer") | self.get("spread", {}))
        if self.namespace not in ("", DEFAULT_NAMESPACE):
            self.source.note(f"needs: the namespace {self.namespace}")
        self.source.report.jobs.append(Converted(self._document, self.source.place(), self._origins, self.data.held))

    def _write_programs(self) -> None:
        main = self.main
        for name, value in {"image": main.image, **main.command_fields(), "env": main.env}.items():
            self.set(name, value, main.source)
        if main.image:
            self.set("container.user", main.user, main.source)
            if any(each.entrypoint and not (each.user and self.get("container.workdir")) for each in self.programs):
                self.set("container.image_defaults", True)
        else:
            main.source.note("needs: the grant process")
        last_step = max((at for at, each in enumerate(self.programs) if each.role is Role.INIT), default=0)
        for at, each in enumerate(self.programs):
            if each is not main:
                self._write_part(each, is_early=each.role is Role.SIDECAR and at < last_step)
        if len(self.programs) > 1 and (main.env or self.data.secrets):
            main.source.assume("this is the main part; the others see its variables, and all see the same secrets")

    def _write_part(self, program: Program, *, is_early: bool) -> None:
        name = plain_name(program.name)
        part = {"name": f"{name}-part" if name == MAIN else name, "image": program.image, **program.command_fields()}
        more = {"env": program.env, "user": program.user, "ready": program.ready, "early": is_early}
        fields = {key: value for key, value in (part | more).items() if value}
        self.add("init" if program.role is Role.INIT else "sidecars", fields, program.source)

    def _write_resources(self) -> None:
        others, usual = self._document.pop("resources", {}), Resources()
        self._write_amount("cpu", CPU, self.cpu_milli, lambda each: each.cpu_milli, Amount(1, 10), usual.cpu_milli)
        least = Amount(MIB, MIB)
        self._write_amount("memory", SIZE, self.memory_bytes, lambda each: each.memory_bytes, least, usual.memory_bytes)
        self.set("resources", self.get("resources", {}) | others)

    def _write_amount(
        self,
        name: str,
        shape: Scalar,
        stated: Amount | None,
        of: Callable[[Program], Amount],
        least: Amount,
        usual: int,
    ) -> None:
        whole, source = stated or together(self.programs, of), self.main.source
        request, limit = (amount and max(amount, floor) for amount, floor in zip(whole, least, strict=True))
        if request:
            self.set(f"resources.{name}", shape.spell(request), source)
        else:
            source.assume(f"a request of {shape.spell(min(limit or usual, usual))} {name}")
        implied = request if name == "memory" else 0  # the limit of a job file that states none
        if limit != implied:
            self.set(f"limits.{name}", shape.spell(limit) if limit else UNLIMITED, source)
        for each in self.programs:
            if of(each).limit not in (0, whole.limit):
                instead = shape.spell(limit) if limit else "which has none unless every part has one"
                each.source.note(f"not carried over: its own {name} limit; it has the task's, {instead}")

    def _write_data(self) -> None:
        data = self.data
        for name in ("files", "secrets", "volumes", "artifacts"):
            self.set(name, getattr(data, name))
        for name, value in (("login", data.login), ("mounts", data.mounts), ("shared", data.shared())):
            self.set(f"container.{name}", value)

    def _write_ports(self) -> None:
        has_own_network = bool(self.main.image) and self.get("container.network") != "host"
        self.set("ports", ports := self.ports.document(has_own_network=has_own_network))
        if fixed := [str(each["host"]) for each in ports.values() if "host" in each]:
            self.source.note(f"needs: the grant host-ports, for {', '.join(fixed)}; a machine holds one such task")
