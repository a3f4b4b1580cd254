"""What machines keep on their disks: images, artifacts and volumes."""

from typing import Annotated

from msgspec import Meta, Struct, field

from packhorse.model.job import JobKey

MAX_CACHED = 1000
NOMINAL_BYTES = 100 * 2**20  # for an image whose size is not known

_Bytes = Annotated[int, Meta(ge=0, le=2**50)]
_Name = Annotated[str, Meta(max_length=500)]


class Layer(Struct, frozen=True, array_like=True):
    id: _Name  # it stands for the layers beneath too, since engines share only whole stacks
    size_bytes: _Bytes


class CachedAsset(Struct, frozen=True, array_like=True):
    """An image, or an artifact, which has one layer."""

    names: Annotated[tuple[_Name, ...], Meta(max_length=MAX_CACHED)]
    layers: Annotated[tuple[Layer, ...], Meta(max_length=MAX_CACHED)]

    @classmethod
    def nominal(cls, name: str) -> "CachedAsset":
        return cls((name,), (Layer(name, NOMINAL_BYTES),))


class VolumeLabel(Struct, frozen=True, array_like=True):
    """What a volume's directory says of itself."""

    id: Annotated[int, Meta(ge=0, le=2**62)]
    owner: _Name  # NAMESPACE/JOB/TASK
    names: Annotated[tuple[_Name, ...], Meta(max_length=MAX_CACHED)]


class Inventory(Struct, frozen=True):
    machine: str
    cached: Annotated[tuple[CachedAsset, ...], Meta(max_length=MAX_CACHED)] = field(default=(), name="held")
    volumes: tuple[int, ...] = ()
    disk_bytes: _Bytes = 0  # what it cannot give up to make room: images in use, logs and idle volumes
    labels: tuple[VolumeLabel, ...] = ()  # of `volumes`


class Volume(Struct, frozen=True):
    """All the named volumes of one task. While the task has it, the task runs on this machine or nowhere."""

    id: int  # that of the assignment that first had it
    job: JobKey
    task: int
    machine: str
    made: bool = False  # its machine has had it, so if it is not there, it has been lost
    released: bool = False  # no task has it, and it is only being kept
    names: tuple[str, ...] = ()  # all that the task has been given, by any version
    made_for: str = ""  # the owner on its label, if it has since been given to another task
    # The rest is of a volume that is released.
    awaits_task: bool = False  # its task gets it, as soon as there is such a task and that has no other
    kept_until_s: float | None = None  # in cell time; the time does not run while its machine is lost
    deleting: bool = False  # it stays on record until its machine has deleted it

    @property
    def owner(self) -> str:
        return self.made_for or owner_text(self.job, self.task)


def owner_text(job: JobKey, task: int) -> str:
    return f"{job.namespace}/{job.name}/{task}"
