"""Converts a task's mounts, and the directories that Nomad gives every task."""

import posixpath

from packhorse.formats.foreign.importing.data import overlap, refuse_volume
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.importing.programs import Program
from packhorse.formats.foreign.nomad.runtime import DIRECTORIES, Runtime
from packhorse.formats.foreign.nomad.templates import NomadTemplate


class Mounts:
    """Converts the mounts of one Nomad task."""

    def __init__(self, builder: JobBuilder, program: Program, runtime: Runtime, templates: list[NomadTemplate]) -> None:
        self._builder = builder
        self._program = program
        self._runtime = runtime
        self._templates = templates
        self._bound: set[str] = set()  # the paths of templates that a bind mount covers

    def read(self, group: Entry) -> None:
        """Add the mounts. A template that is mounted goes to the mount's target, and any other to its own path."""
        task, config = self._program.source, self._program.source["config"]
        for each in config["volumes"]:
            self._short(each, config["volume_driver"])
        for each in (*config["mount"].one_or_more(), *config["mounts"]):
            self._long(each)
        for each in task["volume_mount"].one_or_more():
            self._of_group(each, group)
        for template in self._templates:
            if template.path not in self._bound or self._program.mentions(template.path):
                template.put(self._builder, self._runtime.inside(template.path))

    def make_directories(self) -> None:
        """Create `local`, `alloc` and `secrets`, but unlike Nomad, only if the task mentions or may share them."""
        program, data = self._program, self._builder.data
        for name in DIRECTORIES.values():
            path = "alloc/data" if name == "alloc" and program.mentions("alloc/data") else name
            is_wanted = program.mentions(f"/{name}") or (name == "alloc" and len(self._builder.programs) > 1)
            if is_wanted and not any(overlap(self._runtime.inside(path), each) for each in data.paths):
                if program.image:
                    data.add_shared(f"/{path}", name, program.source)
                else:
                    data.add_file(f"{path}/.keep", "", program.source)

    def _short(self, source: Entry, driver: Entry) -> None:
        origin, target, modes = [*self._runtime.static_text(source).split(":"), "", ""][:3]
        writable = "ro" not in modes.split(",")
        if not target:
            source.give_up("write SOURCE:TARGET")
        if not driver or origin.startswith("/"):
            self._bind(origin, target, source, writable=writable)
        elif driver.text() == "local":
            self._volume(target, origin, source, writable=writable)
        else:
            refuse_volume(driver.text(), driver)

    def _long(self, mount: Entry) -> None:
        origin, target = self._runtime.static_text(mount["source"]), self._runtime.static_text(mount["target"])
        kind, writable = mount["type"].choice(("bind", "volume", "tmpfs"), "volume"), not mount["readonly"].flag()
        if kind == "bind":
            self._bind(origin, target, mount["source"], writable=writable)
        elif driver := mount["volume_options"]["driver_config"]:
            refuse_volume(driver["name"].text("plug-in"), driver)
        elif kind == "volume" and origin:
            self._volume(target, origin, mount, writable=writable)
        else:
            self._builder.data.add_shared(target, target, mount, writable=writable)

    def _bind(self, origin: str, target: str, source: Entry, *, writable: bool) -> None:
        is_own = source.text().startswith(tuple(f"${{{each}}}" for each in DIRECTORIES))
        if origin.startswith("/") and not is_own:
            self._builder.data.add_mount(target, origin, source, writable=writable)
            return
        own = posixpath.normpath("/" + origin.replace("../alloc", "alloc").lstrip("/"))
        if covered := [each for each in self._templates if overlap(f"/{each.path}", own)]:
            for each in covered:
                each.put(self._builder, posixpath.join(target, posixpath.relpath(f"/{each.path}", own)))
            self._bound |= {each.path for each in covered}
        elif self._program.source["artifact"]:
            source.refuse("an artifact is in one place; give it this path as its `destination`")
        else:
            source.assume("an empty directory, which goes with the task as its own directory would")
            self._builder.data.add_shared(target, own, source, writable=writable)

    def _of_group(self, mount: Entry, group: Entry) -> None:
        if not (volume := group["volume"][mount["volume"].required()]).is_given:
            mount["volume"].give_up("the group has no such volume; add it")
        if (kind := volume["type"].text("host")) != "host":
            refuse_volume(kind, volume["type"])
            return
        target = self._runtime.static_text(mount["destination"])
        read_only = [each["read_only"].flag() for each in (mount, volume)]
        path = target if self._program.image else target.lstrip("/")
        self._volume(path, volume["source"].required(), mount, writable=not any(read_only))

    def _volume(self, path: str, name: str, source: Entry, *, writable: bool) -> None:
        if other_job := self._builder.other_owner(f"volume {name}"):
            source.refuse(f"{other_job} has the volume {name} too, and a volume is one task's; bind a path in both")
        source.assume("each task has a volume of its own on its machine, which starts empty")
        self._builder.data.add_volume(path, name, source, writable=writable)
