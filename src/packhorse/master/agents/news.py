"""Turns what an agent says about its machine into the controller's events."""

from collections.abc import Iterator

from msgspec import structs

from packhorse.cell.cell import Cell
from packhorse.master.agents.after_restore import forgotten_results
from packhorse.model.event import Connected, Event, InventoryReported, ListenersReported, StatusReported, UsageReported
from packhorse.model.network import MachineListeners
from packhorse.wire.link import Hello, Status


def events_of(cell: Cell, machine: str, message: Hello | Status) -> Iterator[Event[None]]:
    """Yield the events in the order in which they must be applied. An agent can speak only for its own machine."""
    loans = message.loans and structs.replace(message.loans, machine=machine)
    if isinstance(message, Hello):
        yield Connected(
            message.machine, message.reports + forgotten_results(cell, machine, message.reports), message.agent
        )
        if loans:
            yield UsageReported(machine, [], loans)
    else:
        if message.uses or loans:  # Some of the usage may be of attempts that the reports end.
            yield UsageReported(machine, message.uses, loans)
        yield StatusReported(machine, message.reports)
    if message.inventory:
        yield InventoryReported(structs.replace(message.inventory, machine=machine))
    if message.listeners is not None and message.listeners != cell.listeners.get(machine, ()):
        yield ListenersReported(MachineListeners(machine, message.listeners))


def poll_interval_s(cell: Cell, machine: str) -> float:
    """Return how often to ask a machine for its news."""
    return cell.settings.serving_poll_interval_s if machine in cell.observed.serving else cell.settings.poll_interval_s
