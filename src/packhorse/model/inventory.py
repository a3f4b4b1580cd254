"""Defines what machines keep on their disks: images, artifacts and volumes."""

from typing import Annotated

from msgspec import Meta, Struct, field

from packhorse.model.job import JobKey

MAX_CACHED = 1000  # the longest list of assets, names or layers that a machine may report
NOMINAL_BYTES = 100 * 2**20  # the size that is assumed for an asset which no machine has reported

_Bytes = Annotated[int, Meta(ge=0, le=2**50)]
_Name = Annotated[str, Meta(max_length=500)]


class Layer(Struct, frozen=True, array_like=True):
    """One layer of an image."""

    id: _Name  # it also identifies the layers beneath, since container engines share only whole stacks
    size_bytes: _Bytes


class CachedAsset(Struct, frozen=True, array_like=True):
    """An image or an artifact on a machine's disk. An artifact has one layer."""

    names: Annotated[tuple[_Name, ...], Meta(max_length=MAX_CACHED)]
    layers: Annotated[tuple[Layer, ...], Meta(max_length=MAX_CACHED)]

    @classmethod
    def nominal(cls, name: str) -> "CachedAsset":
        """Return a stand-in for an asset whose layers and size are not known."""
        return cls((name,), (Layer(name, NOMINAL_BYTES),))


class VolumeLabel(Struct, frozen=True, array_like=True):
    """The label in a volume's directory, which says whom the volume belongs to."""

    id: Annotated[int, Meta(ge=0, le=2**62)]
    owner: _Name  # NAMESPACE/JOB/TASK
    names: Annotated[tuple[_Name, ...], Meta(max_length=MAX_CACHED)]


class Inventory(Struct, frozen=True):
    """What one machine has on its disk, as its agent reports it."""

    machine: str
    cached: Annotated[tuple[CachedAsset, ...], Meta(max_length=MAX_CACHED)] = field(default=(), name="held")
    volumes: tuple[int, ...] = ()  # their ids
    disk_bytes: _Bytes = 0  # disk that it cannot free to make room: images in use, logs and idle volumes
    labels: tuple[VolumeLabel, ...] = ()  # the labels of those volumes


class Volume(Struct, frozen=True):
    """All the named volumes of one task. A task that has a volume can run only on the volume's machine."""

    id: int  # the id of the first assignment that had it
    job: JobKey
    task: int
    machine: str
    made: bool = False  # its machine has reported it, so if it is missing there, it has been lost
    released: bool = False  # no task has it, and it is kept only for a while
    names: tuple[str, ...] = ()  # the name of every volume that any version has given the task
    made_for: str = ""  # the owner on its label, if it has since been given to another task
    # The remaining fields apply only to a released volume.
    awaits_task: bool = False  # its task gets it as soon as that task exists and has no other volume
    kept_until_s: float | None = None  # in cell time; the time does not run while its machine is lost
    deleting: bool = False  # the record stays until the machine has deleted the data

    @property
    def owner(self) -> str:
        return self.made_for or owner_text(self.job, self.task)


def owner_text(job: JobKey, task: int) -> str:
    return f"{job.namespace}/{job.name}/{task}"
