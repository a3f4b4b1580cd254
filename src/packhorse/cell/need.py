"""What a task takes, in the terms that the columns count in."""

from enum import IntEnum
from operator import sub

from msgspec import Struct, structs

from packhorse.cell.charge import can_move, charge_of, profiles_of
from packhorse.model.job import Job, JobSpec, Purchase, Resources
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.model.sizing import CpuMemory, Profile

# Devices are counted in millionths, so that a share given as an amount of memory loses next to nothing.
WHOLE_DEVICE = 1_000_000


class Dimension(IntEnum):
    """The amounts that every machine has."""

    CPU = 0
    MEMORY = 1
    DISK = 2
    NETWORK = 3
    PORTS = 4  # of the dynamic range
    # Everybody takes their reservation of CPU and memory. Production also takes its full charge of these two, so
    # it never counts on room that is lent. So does any task that cannot move, for memory.
    FIRM_CPU = 5
    FIRM_MEMORY = 6


PLAIN, FIRM = slice(Dimension.FIRM_CPU), slice(Dimension.FIRM_CPU, len(Dimension))
DIMENSION_NAMES = [dimension.name.lower() for dimension in Dimension][PLAIN]


class Need(Struct, frozen=True, cache_hash=True):
    amounts: tuple[int, ...]  # by Dimension
    devices: int
    device_share: int  # of each device, before its memory is considered
    device_memory_bytes: int
    host_ports: tuple[int, ...]
    custom: tuple[tuple[str, int], ...]
    production: bool
    profiles: tuple[Profile, Profile] | None = None  # of production that is sized by its use
    above_request: CpuMemory | None = None  # of its charge
    reserved: bool = False

    @classmethod
    def of(cls, spec: JobSpec) -> "Need":
        """By its request."""
        return cls._of(spec, spec.resources.sized, spec.priority >= PRODUCTION_PRIORITY, movable=spec.can_move)

    @classmethod
    def of_version(cls, job: Job, spec: JobSpec, version: int) -> "Need":
        """By its charge. As for quota, outdated tasks have the job's present priority."""
        charge, production = charge_of(job, spec, version), job.spec.priority >= PRODUCTION_PRIORITY
        profiles = profiles_of(job, spec, charge) if production else None
        return cls._of(spec, charge, production, profiles, movable=can_move(job, spec))

    @classmethod
    def _of(
        cls,
        spec: JobSpec,
        charge: CpuMemory,
        production: bool,
        profiles: tuple[Profile, Profile] | None = None,
        *,
        movable: bool = True,
    ) -> "Need":
        asked = spec.resources
        firm = charge if production else (0, 0 if movable else charge.memory_bytes)
        host_ports = tuple(sorted(port.host for port in spec.ports.values() if port.host))
        dynamic_ports = len(spec.ports) - len(host_ports)
        return cls(
            (*charge, asked.disk_bytes, asked.network_bps, dynamic_ports, *firm),
            asked.gpu_devices,
            min(asked.gpu_milli, WHOLE_GPU_MILLI) * (WHOLE_DEVICE // WHOLE_GPU_MILLI),
            asked.gpu_memory_bytes,
            host_ports,
            asked.custom,
            production,
            profiles,
            CpuMemory(*above) if any(above := [max(each, 0) for each in map(sub, charge, asked.sized)]) else None,
            spec.purchase is Purchase.RESERVED,
        )

    @classmethod
    def of_resources(cls, resources: Resources, *, production: bool = False) -> "Need":
        return cls._of(JobSpec(name="", resources=resources), resources.sized, production)

    @property
    def charge(self) -> CpuMemory:
        return CpuMemory(*self.amounts[: Dimension.DISK])

    def unsized(self) -> "Need":
        """All but its CPU and memory."""
        amounts = 0, 0, *self.amounts[Dimension.DISK : Dimension.FIRM_CPU], 0, 0
        return structs.replace(self, amounts=amounts, production=False, profiles=None, above_request=None)

    def keeping(self, cpu_milli: int, memory_bytes: int) -> "Need":
        """With a reservation in place of its charge."""
        cpu, memory, *rest = self.amounts
        return structs.replace(self, amounts=(min(cpu, cpu_milli), min(memory, memory_bytes), *rest))

    def extras_of(self, other: "Need") -> list[int]:
        """How much the other takes of each of this one's extras."""
        custom = dict(other.custom)
        return [*(custom.get(name, 0) for name, _ in self.custom), *(p in other.host_ports for p in self.host_ports)]

    @property
    def extras(self) -> int:
        """How many counted things it needs that not every machine has: its custom resources, then its fixed ports."""
        return len(self.custom) + len(self.host_ports)

    def share_of(self, device_memory_bytes: int) -> int:
        """What the task takes of each of its devices. More than a whole one means it cannot fit."""
        if not self.device_memory_bytes:
            return self.device_share
        if self.device_memory_bytes > device_memory_bytes:
            return WHOLE_DEVICE + 1
        return max(self.device_share, -(-self.device_memory_bytes * WHOLE_DEVICE // device_memory_bytes))
