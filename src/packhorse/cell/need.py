"""Converts a task's request and charge into the amounts that the columns count."""

from enum import IntEnum
from operator import sub

from msgspec import Struct, structs

from packhorse.cell.charge import can_move, charge_of, growth_of, profiles_of
from packhorse.model.job import Job, JobSpec, Purchase, Resources
from packhorse.model.priority import PRODUCTION_PRIORITY
from packhorse.model.quantities import WHOLE_GPU_MILLI
from packhorse.model.sizing import CpuMemory, Profile

# GPUs are counted in millionths, so that a share which is given as an amount of memory loses almost nothing to
# rounding.
WHOLE_DEVICE = 1_000_000


class Dimension(IntEnum):
    """The resources that every machine has. They index `Need.amounts`, and the columns of capacity and free room."""

    CPU = 0
    MEMORY = 1
    DISK = 2
    NETWORK = 3
    PORTS = 4  # how many ports of the dynamic range
    # CPU and memory are counted twice, so that lent room can be told from free room. Every task takes its reservation
    # from CPU and MEMORY. A production task also takes its full charge from the two firm dimensions, so that it
    # does not rely on room that is only lent for now. Any other task that cannot move does the same for memory.
    FIRM_CPU = 5
    FIRM_MEMORY = 6


PLAIN, FIRM = slice(Dimension.FIRM_CPU), slice(Dimension.FIRM_CPU, len(Dimension))
DIMENSION_NAMES = [dimension.name.lower() for dimension in Dimension][PLAIN]


class Need(Struct, frozen=True, cache_hash=True):
    """What one task takes from a machine, in the units that `Columns` counts.

    Its CPU and memory are the task's charge, and the other amounts are its request. All tasks of one job version have
    the same need. It is hashable, so it can serve as the key of a cache.
    """

    amounts: tuple[int, ...]  # by Dimension
    devices: int  # how many GPUs it uses, wholly or in part
    device_share: int  # the millionths that it requests of each device; see `share_of` for what it takes
    device_memory_bytes: int  # the GPU memory that it requests on each device
    host_ports: tuple[int, ...]  # the fixed ports that it needs on the machine
    custom: tuple[tuple[str, int], ...]  # the name and amount of each custom resource
    production: bool  # its priority is in the production band or above
    profiles: tuple[Profile, Profile] | None = None  # of CPU and memory, if it is production and is sized by its use
    above_request: CpuMemory | None = None  # how far its charge exceeds its request, if it does
    reserved: bool = False  # it runs in its namespace's reserved room
    system: bool = False  # it belongs to a system job, so it is no reason to keep its machine on
    growth_bytes: int = 0  # the memory that it should have room to grow by
    fits_by_peak: bool = False  # its machine's expected peak is checked in place of the firm dimensions

    @classmethod
    def of(cls, spec: JobSpec) -> "Need":
        """Return the need of a task that is charged its request."""
        return cls._of(spec, spec.resources.sized, spec.priority >= PRODUCTION_PRIORITY, movable=spec.can_move)

    @classmethod
    def of_version(cls, job: Job, spec: JobSpec, version: int) -> "Need":
        """Return the need of a task of one version, at its charge.

        An outdated task counts at the job's present priority, as it does for quota.
        """
        charge, production = charge_of(job, spec, version), job.spec.priority >= PRODUCTION_PRIORITY
        profiles = profiles_of(job, spec, charge) if production else None
        movable = can_move(job, spec)
        fits_by_peak = bool(profiles) and movable and job.spec.needs_headroom
        need = cls._of(spec, charge, production, profiles, movable=movable)
        growth_bytes = growth_of(spec, charge) if production and job.spec.is_observed else 0
        return structs.replace(need, growth_bytes=growth_bytes, fits_by_peak=fits_by_peak)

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
            spec.kind.one_per_machine,
        )

    @classmethod
    def of_resources(cls, resources: Resources, *, production: bool = False) -> "Need":
        return cls._of(JobSpec(name="", resources=resources), resources.sized, production)

    @property
    def charge(self) -> CpuMemory:
        return CpuMemory(*self.amounts[: Dimension.DISK])

    def unsized(self) -> "Need":
        """Return this need without its CPU and memory."""
        amounts = 0, 0, *self.amounts[Dimension.DISK : Dimension.FIRM_CPU], 0, 0
        return structs.replace(
            self,
            amounts=amounts,
            production=False,
            profiles=None,
            above_request=None,
            growth_bytes=0,
            fits_by_peak=False,
        )

    def keeping(self, cpu_milli: int, memory_bytes: int) -> "Need":
        """Return this need with its charge lowered to a reservation. The firm amounts stay as they are."""
        cpu, memory, *rest = self.amounts
        return structs.replace(self, amounts=(min(cpu, cpu_milli), min(memory, memory_bytes), *rest))

    def extras_of(self, other: "Need") -> list[int]:
        """Return how much the other need takes of each of this need's extras."""
        custom = dict(other.custom)
        return [*(custom.get(name, 0) for name, _ in self.custom), *(p in other.host_ports for p in self.host_ports)]

    @property
    def extras(self) -> int:
        """How many *extras* it has. Those are its custom resources, followed by its fixed ports."""
        return len(self.custom) + len(self.host_ports)

    def share_of(self, device_memory_bytes: int) -> int:
        """Return the millionths that the task takes of a device with this much memory.

        More than a whole device means that the task cannot fit.
        """
        if not self.device_memory_bytes:
            return self.device_share
        if self.device_memory_bytes > device_memory_bytes:
            return WHOLE_DEVICE + 1
        return max(self.device_share, -(-self.device_memory_bytes * WHOLE_DEVICE // device_memory_bytes))
