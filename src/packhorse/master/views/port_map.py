"""Builds the entries of the port map, which tells every agent's firewall who may connect to what."""

from collections.abc import Iterator

from packhorse.cell.cell import Cell
from packhorse.master.views.route_ports import routed_ports
from packhorse.model.attempt import Assignment
from packhorse.model.machine import Machine
from packhorse.model.namespace import Grant
from packhorse.model.network import MachinePorts, NetworkPolicy, TaskPort, Transport
from packhorse.model.parts import uses_host_network


def holds_ports(assignment: Assignment) -> bool:
    return bool(assignment.ports) and assignment.live and not assignment.withheld


def machine_ports(cell: Cell, machine: Machine) -> MachinePorts:
    spec = machine.spec
    residents = filter(holds_ports, cell.residents[spec.name].values())
    return MachinePorts(
        name=spec.name,
        addresses=machine.addresses_since or {spec.address: 0.0},
        silent_since=machine.silent_since if spec.isolates else None,
        network_id=spec.network_id,
        guarded=(spec.first_port, spec.last_port) if spec.isolates else None,
        serves=_served(cell, machine) if spec.one_namespace else None,
        ports=tuple(port for assignment in residents for port in _ports(cell, assignment)),
        listeners=cell.listeners.get(spec.name, ()),
    )


def _served(cell: Cell, machine: Machine) -> tuple[str, ...]:
    running = {each.job.namespace for each in cell.residents[machine.name].values() if not each.lease}
    return tuple(sorted(filter(None, running | {machine.only_for})))


def _ports(cell: Cell, assignment: Assignment) -> Iterator[TaskPort]:
    job = cell.jobs[assignment.job]
    spec, routed = job.specs[assignment.version], routed_ports(job, assignment.version)
    # An engine publishes only TCP, but a task on the machine's own network can use its ports for UDP too.
    has_own_network = spec.image and not uses_host_network(spec.container)
    transports: tuple[Transport, ...] = ("tcp",) if has_own_network else ("tcp", "udp")
    for name, number in zip(sorted(spec.ports), assignment.ports, strict=True):
        yield TaskPort(number, spec.namespace, job.spec.allow, name in routed, bool(spec.ports[name].host), transports)


def network_policy(cell: Cell) -> NetworkPolicy:
    specs = [cell.tenants[name].spec for name in sorted(cell.tenants)]

    def granted(grant: Grant) -> tuple[str, ...]:
        return tuple(spec.name for spec in specs if grant in spec.grants)

    return NetworkPolicy(
        trusted=cell.network.trusted,
        open=tuple(spec.name for spec in specs if not spec.isolation),
        metadata=granted(Grant.METADATA),
        routed_ports=granted(Grant.ROUTED_PORTS),
        all_ports=granted(Grant.ALL_PORTS),
    )
