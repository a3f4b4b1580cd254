"""Converts a task's templates into files, variables and secrets."""

import re
from typing import NamedTuple

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.env_files import EnvLine, settings_in
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.nomad.runtime import Runtime

_ACTION = re.compile(r'(-?)\s*+(?:env\s+"([\w.-]+)"|/\*.*\*/)\s*+(-?)', re.DOTALL)
_KEYWORD = re.compile(r"\b(?:secret|key|keyOrDefault|service|nomad[A-Z][a-z]+|range|if)\b")


class NomadTemplate(NamedTuple):
    """A rendered `template` block."""

    path: str  # relative to the task's directory
    text: str
    source: Entry

    @property
    def is_secret(self) -> bool:
        return self.path.startswith("secrets/")

    def put(self, builder: JobBuilder, target: str) -> None:
        if self.is_secret:
            name = f"{builder.name}/{self.path.removeprefix('secrets/')}"
            builder.data.add_secret(name, self.text.encode(), self.source, file=target)
        else:
            builder.data.add_file(target, self.text, self.source)


def read_templates(builder: JobBuilder, program: Program, runtime: Runtime) -> list[NomadTemplate]:
    """Set the variables from `env` templates. Return the other templates, whose paths depend on the mounts."""
    files = []
    for block in program.source["template"].one_or_more():
        if block["source"]:
            block["source"].give_up("Packhorse renders nothing on a machine; give the text as `data`")
        template = NomadTemplate(runtime.own_path(block["destination"]), _rendered(block, runtime), block)
        if template.is_secret or not block["env"].flag():
            runtime.require_static(template.text, block["data"])
        if block["env"].flag():
            _set_variables(builder, program, runtime, template)
        else:
            files.append(template)
    return files


def _set_variables(builder: JobBuilder, program: Program, runtime: Runtime, template: NomadTemplate) -> None:
    for name, value, _ in template.source["data"].parsed(lambda _: list(settings_in(template.text)), list[EnvLine]()):
        if value is not None and template.is_secret:
            runtime.secrets.add(name)
            builder.data.add_secret(f"{builder.name}/{name}", value.encode(), template.source, env=name)
        elif value is not None:
            builder.set_variable(program, name, value, template.source)


def _rendered(template: Entry, runtime: Runtime) -> str:
    """Render a template. Only the function `env` works without Consul, Vault or Nomad, so any other is refused."""
    data = template["data"]
    left, right = template["left_delimiter"].text() or "{{", template["right_delimiter"].text() or "}}"
    first, *actions = data.text().split(left)
    pieces = [first]
    for action, _, after in (each.partition(right) for each in actions):
        if not (found := _ACTION.fullmatch(action)):
            named = word[0] if (word := _KEYWORD.search(action)) else "an action"
            data.give_up(f"Packhorse renders no templates, and this has {named}; write the text out, or use a secret")
        pieces[-1] = pieces[-1].rstrip() if found[1] else pieces[-1]
        pieces += [runtime.value_of(found[2], data) if found[2] else "", after.lstrip() if found[3] else after]
    return "".join(pieces)
