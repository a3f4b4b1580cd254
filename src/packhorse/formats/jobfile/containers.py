"""Defines the job fields for containers, init steps and sidecars."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec import structs

from packhorse.formats.jobfile.data import ABSOLUTE_PATH
from packhorse.formats.jobfile.service import CHECK, COMMAND, review_check_port, with_port
from packhorse.formats.schema import scalars
from packhorse.formats.schema.scalars import BOOLEAN, TEXT
from packhorse.formats.schema.shapes import Field, Findings, ListOf, MapOf, Record, Scalar, TextOr
from packhorse.formats.schema.tree import Node
from packhorse.model.image import Image
from packhorse.model.job import Port
from packhorse.model.names import JOB_NAME, LABEL_NAME, VARIABLE_NAME
from packhorse.model.parts import MAIN, MAX_SIDE_PARTS, Container, Mount, Network, Part, PartRole


def _image(text: str) -> str:
    Image.parse(text)
    return text


def _user(text: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,31}(:\w[\w.-]{0,31})?", text, re.ASCII):
        raise ValueError("write a name or a number, and after a colon a group, such as app or 1000:1000")
    return text


def _review_part(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    if not {"command", "image", "args"} & given.keys():
        yield "command", "a part needs a command or an image"
    if values.get("name") == MAIN:
        yield "name", f"{MAIN} is the name of the job's own program; choose another"
    yield from review_command(values, given)


def review_command(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    command = values.get("command")
    if command is not None and not "".join(command[:1] if isinstance(command, tuple) else command).strip():
        yield "command", "this is empty; name a program to run"
    elif {"command", "args"} <= given.keys():
        yield "args", "these are for an image's own entrypoint; with a command, add them to that"


IMAGE = Scalar(_image, str, "an image such as python:3.13", {"type": "string"})
ARGUMENTS = ListOf(TEXT, 4096)
VARIABLES = MapOf(scalars.name(VARIABLE_NAME), TEXT, 1000, "{MODE: live}")

_USER = Scalar(_user, str, "a user")
_PART_FIELDS = {
    "name": Field(scalars.name(JOB_NAME), "The part's name, for `logs --part` and `exec --part`.", required=True),
    "image": Field(IMAGE, "The part's container image.", default="the job's image"),
    "command": Field(COMMAND, "The part's program, written like the job's `command`."),
    "args": Field(ARGUMENTS, "Arguments for the entrypoint of the part's image."),
    "env": Field(VARIABLES, "Variables that the part gets in addition to the job's."),
    "user": Field(
        _USER, "The user that the part runs as.", default="`container.user`, if the part has no image of its own"
    ),
}
_SIDECAR_FIELDS = _PART_FIELDS | {
    "ready": Field(CHECK, "A check that must pass before the next part starts."),
    "early": Field(BOOLEAN, "Whether the sidecar starts before the init steps."),
}
_MOUNT = Record(
    Mount,
    {
        "host": Field(ABSOLUTE_PATH, "The path on the machine, which must exist.", required=True),
        "writable": Field(BOOLEAN, "Whether the container may write to the mount."),
    },
)
_HOST_PATH = Scalar(lambda text: Mount(ABSOLUTE_PATH.parse(text)), str, "a path", ABSOLUTE_PATH.json_schema)
_CONTAINER = Record(
    Container,
    {
        "user": Field(
            _USER,
            "The user that the main program runs as: a name or a number, optionally with `:GROUP`.",
            default="the image's user, or else the namespace's user for a `command` and root for an entrypoint",
        ),
        "workdir": Field(
            ABSOLUTE_PATH,
            "The directory in which the main program starts.",
            default="the image's `WORKDIR`, or else `/scratch` for a `command` and `/` for an entrypoint",
        ),
        "login": Field(
            scalars.name(JOB_NAME),
            "The secret for the main image's registry. It holds `USER:PASSWORD` or Docker's `config.json`.",
        ),
        "runtime": Field(
            scalars.name(LABEL_NAME),
            "A runtime that Docker knows, such as gVisor's `runsc`. Only machines that have the runtime fit. An "
            "agent's `--runtime` applies to all its containers.",
            default="the engine's runtime",
        ),
        "network": Field(
            scalars.choice(Network),
            "`own` gives the task its own network. `host` uses the machine's, and needs the grant `host-network`.",
        ),
        "privileged": Field(
            BOOLEAN,
            "Whether the container gets all of the machine's devices and root's powers. This needs the grant "
            "`privileged`.",
        ),
        "mounts": Field(
            MapOf(ABSOLUTE_PATH, TextOr(_HOST_PATH, _MOUNT), 32, "{/data: /mnt/data}"),
            "Maps paths in the container to paths on the machine, and needs the grant `host-mounts`. A string stands "
            "for `host` alone. A mount inside a read-only mount needs its mount point to exist.",
        ),
        "shared": Field(
            MapOf(ABSOLUTE_PATH, scalars.name(JOB_NAME), 32, "{/cache: cache}"),
            "Maps paths to names of empty directories that all of a task's containers share. Paths with the same name "
            "are one directory.",
            if_set=True,
        ),
        "image_defaults": Field(
            BOOLEAN,
            "Whether every `command` starts with the user and directory that the image's entrypoint would have. "
            "`user` and `workdir` still override them.",
            if_set=True,
        ),
    },
)
CONTAINER_FIELDS = {
    "container": Field(_CONTAINER, "How the job's containers run. Only a job with an `image` can have this field."),
    "init": Field(
        ListOf(
            Record(partial(Part, role=PartRole.INIT), _PART_FIELDS, review=_review_part), MAX_SIDE_PARTS, or_one=True
        ),
        "Up to 8 steps that must succeed, in order, before the main program starts.",
    ),
    "sidecars": Field(
        ListOf(
            Record(partial(Part, role=PartRole.SIDECAR), _SIDECAR_FIELDS, review=_review_part),
            MAX_SIDE_PARTS,
            or_one=True,
        ),
        "Up to 8 programs that start before the main program and stop after it.",
    ),
}


def fill_parts(values: dict[str, Any]) -> None:
    """Give the sidecars' checks their default port, and give a job with an image the default `container`."""
    ports = values.get("ports", {})
    values["sidecars"] = tuple(
        structs.replace(each, ready=with_port(each.ready, ports)) if each.ready else each
        for each in values.get("sidecars", ())
    )
    if values.get("image"):
        values.setdefault("container", Container())


def review_containers(values: dict[str, Any], given: Mapping[str, Node]) -> Findings:
    in_container = "image" in given
    names: set[str] = set()
    for field in ("container", "args"):
        if field in given and not in_container:
            yield field, "only a job with an `image` has this" + "; add them to `command`" * (field == "args")
    for field in ("init", "sidecars"):
        for at, part in enumerate(values.get(field, ())):
            if part.name in names:
                yield f"{field}[{at}].name", f"two parts are named {part.name}; rename one"
            if not in_container and (part.image or part.args or part.user):
                yield f"{field}[{at}]", "a task's parts are all containers or all processes; give the job an `image`"
            if part.ready and ("ports" in values or "ports" not in given):
                yield from review_check_port(f"{field}[{at}].ready", part.ready, values.get("ports", {}))
            names.add(part.name)
    if values.get("container", Container()).network is Network.HOST:
        ports: dict[str, Port] = values.get("ports", {})
        for name in (name for name, port in ports.items() if port.to):
            yield f"ports.{name}.to", "on the host's network a container has no ports of its own; use `host`"
