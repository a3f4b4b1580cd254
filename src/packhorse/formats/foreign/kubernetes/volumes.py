"""Converts the volumes that a pod's containers mount."""

import posixpath
from pathlib import PurePosixPath

from packhorse.formats.foreign.importing.data import file_text, overlap, refuse_volume
from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.job_builder import JobBuilder
from packhorse.formats.foreign.kubernetes.objects import Object, Objects
from packhorse.formats.foreign.kubernetes.values import keys_of, value_of

_ON_ITS_MACHINE = "a volume on the task's machine, which starts empty and has no limit of size"
_REMOTE = ("nfs", "csi", "cephfs", "rbd", "iscsi", "glusterfs", "azureFile", "azureDisk", "awsElasticBlockStore")


class PodVolumes:
    """Converts one pod's mounts into the job's files, secrets, volumes and shared directories."""

    def __init__(self, builder: JobBuilder, workload: Object, objects: Objects, pod: Entry) -> None:
        self._builder = builder
        self._data = builder.data
        self._workload = workload
        self._objects = objects
        self._volumes = {each["name"].required(): each for each in pod["volumes"]}
        templates = workload.entry["spec"]["volumeClaimTemplates"]
        self._templates = {each["metadata"]["name"].required(): each for each in templates}
        self._parts: dict[str, set[str]] = {}  # the subPaths that are mounted, by volume

    def read(self) -> None:
        programs, seen_by = self._builder.programs, dict[str, list[Entry]]()
        for program in programs:
            for mount in program.source["volumeMounts"]:
                self._mount(mount)
                seen_by.setdefault(mount["mountPath"].text(), []).append(mount)
            for device in program.source["volumeDevices"]:
                device.refuse("Packhorse has no block volumes; use a file system")
        for mounts in seen_by.values():
            if len(mounts) < len(programs):
                mounts[0].assume("every part of the task has this mount")

    def _mount(self, mount: Entry) -> None:
        name, path, part = mount["name"].required(), mount["mountPath"].required(), mount["subPath"].text()
        path, is_writable = posixpath.join("/", path), not mount["readOnly"].flag()
        if mount["subPathExpr"]:
            mount["subPathExpr"].refuse("a mount's path has no variables; write subPath")
        if name in self._templates:
            self._templates[name].skip("apiVersion", "kind")
            self._templates[name]["spec"].drop(f"it becomes {_ON_ITS_MACHINE}")
            self._data.add_volume(path, self._directory_name(name, part, mount), mount, writable=is_writable)
            return
        if name not in self._volumes:
            mount["name"].give_up(f"there is no volume {name}; add it under `volumes`")
        volume = self._volumes[name]
        source = next((each for each in volume.fields() if each.key != "name" and each.is_given), volume["emptyDir"])
        match source.key:
            case "emptyDir" | "ephemeral":
                self._empty(source, self._directory_name(name, part, mount), path, mount)
            case "hostPath":
                if source["type"].text().endswith("OrCreate"):
                    source["type"].drop("the path must exist")
                self._data.add_mount(
                    path, str(PurePosixPath(source["path"].required(), part)), mount, writable=is_writable
                )
            case "persistentVolumeClaim":
                self._claim(source, path, part, mount)
            case "configMap" | "secret":
                self._project(source, path, part)
            case "projected" if any(each["serviceAccountToken"] for each in source["sources"]):
                source.drop("there is no Kubernetes API for a task to speak to")
            case "projected":
                for each in (field for sources in source["sources"] for field in sources.fields()):
                    self._project(each, path, part)
            case _:
                refuse_volume(source.key, source)

    def _directory_name(self, name: str, part: str, mount: Entry) -> str:
        """Return a directory name for a volume's subPath.

        Each subPath becomes a separate directory, which means the same as long as none lies inside another.
        """
        parts = self._parts.setdefault(name, set())
        if any(each != part and overlap(f"/{each}", f"/{part}") for each in parts):
            mount.refuse(f"{name} is mounted both whole and by a subPath of it; mount the same directory everywhere")
        parts.add(part)
        return f"{name}/{part}"

    def _empty(self, source: Entry, name: str, path: str, mount: Entry) -> None:
        if posixpath.normpath(path) == "/dev/shm":
            source.skip()
            mount.drop("/dev/shm is the engine's: 64Mi, or half of the memory request for a task with GPUs")
            return
        source["medium"].drop("it is on disk")
        self._data.add_shared(path, name, mount, writable=not mount["readOnly"].flag())

    def _claim(self, source: Entry, path: str, part: str, mount: Entry) -> None:
        name = source["claimName"].required()
        claim = self._objects.find("PersistentVolumeClaim", name, self._workload)
        is_many = self._builder.replicas > 1 or self._builder.kind == "system"
        if is_many or self._builder.other_owner(f"claim {name}"):
            why = f"several tasks share the claim {name}, and a volume is one task's"
            source.refuse(f"{why}; use a StatefulSet's volumeClaimTemplates, or shared storage through hostPath")
        if claim:
            bound = self._objects.find("PersistentVolume", claim.entry["spec"]["volumeName"].text())
            for kind in (each for each in _REMOTE if bound and bound.entry["spec"][each]):
                refuse_volume(kind, source)
            claim.entry["spec"].drop(f"it becomes {_ON_ITS_MACHINE}")
        source.assume(f"the claim {name} is {_ON_ITS_MACHINE}")
        self._data.add_volume(
            path, self._directory_name(name, part, mount), mount, writable=not mount["readOnly"].flag()
        )

    def _project(self, source: Entry, path: str, part: str) -> None:
        if source.key not in ("configMap", "secret"):
            source.drop("there is no Kubernetes API to speak to or to tell of")
            return
        kind = "Secret" if source.key == "secret" else "ConfigMap"
        name, is_optional = source["secretName"].text() or source["name"].required(), source["optional"].flag()
        holder = self._objects.find(kind, name, self._workload)
        items = {each["path"].required(): each["key"].required() for each in source["items"]}
        items = items or {key: key for key in (keys_of(holder) if holder else [part] if part else [])}
        if holder is None and is_optional:
            source.drop(f"the {kind} {name} is optional, and is not in these files")
        elif holder is None and kind == "ConfigMap":
            source.refuse(f"the ConfigMap {name} is not in these files; give its file too")
        elif holder is None and not items:
            source.assume(
                f"one file, {name}, as the Secret's keys are unknown; give its file too, or list them as `items`"
            )
            self._data.add_secret(name, None, source, file=posixpath.join(path, name))
        else:
            for inside, key in items.items():
                if not part or inside == part or inside.startswith(f"{part}/"):
                    self._file(holder, name, key, posixpath.join(path, inside[len(part) :].lstrip("/")), source)

    def _file(self, holder: Object | None, name: str, key: str, path: str, source: Entry) -> None:
        value = value_of(holder, key) if holder else None
        if holder and value is None:
            source.refuse(f"the {holder} has no key {key}; add it")
        elif holder and holder.kind == "ConfigMap" and (text := file_text(value or b"")) is not None:
            self._data.add_file(path, text, source)
        else:  # binary data also has to be carried as a secret
            self._data.add_secret(f"{name}/{key}", value, source, file=path)
