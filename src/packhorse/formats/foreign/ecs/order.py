"""Works out the order in which a task's containers start, and which of them is the main part."""

import graphlib

from packhorse.formats.foreign.importing.entry import Entry
from packhorse.formats.foreign.importing.programs import Program
from packhorse.model.parts import PartRole


def in_order(definitions: Entry) -> tuple[list[Program], dict[str, set[str]]]:
    """Return the programs in starting order, and the conditions that others wait for on each.

    A container whose exit another waits for becomes an init step.
    """
    programs = {each["name"].required(): Program(each["name"].text(), each, PartRole.SIDECAR) for each in definitions}
    order, conditions = graphlib.TopologicalSorter[str](), dict[str, set[str]]()
    for name, program in programs.items():
        order.add(name)
        for dependency in program.source["dependsOn"]:
            if (other := dependency["containerName"].required()) not in programs:
                dependency.give_up(f"there is no container {other}")
            order.add(name, other)
            condition = dependency["condition"].choice(("START", "COMPLETE", "SUCCESS", "HEALTHY"))
            conditions.setdefault(other, set()).add(condition)
            if condition == "COMPLETE":
                dependency["condition"].assume(f"{other} must succeed, and not only end")
    try:
        ordered = [programs[name] for name in order.static_order()]
    except graphlib.CycleError as error:
        definitions.give_up(f"these containers wait for each other: {', '.join(error.args[1])}")
    for program in ordered:
        if conditions.get(program.name, set()) & {"COMPLETE", "SUCCESS"}:
            program.role = PartRole.INIT
            program.source.skip("essential")
        elif not program.source["essential"].flag(default=True):
            program.source["essential"].drop("the task is restarted when any of its parts ends")
    if not (lasting := [each for each in programs.values() if each.role is not PartRole.INIT]):
        definitions.give_up("a task needs an essential container")
    main = max(lasting, key=lambda each: _main_rank(each.source, is_awaited=each.name in conditions))
    main.role = PartRole.MAIN
    return [*(each for each in ordered if each is not main), main], conditions


def _main_rank(container: Entry, *, is_awaited: bool) -> tuple[bool, ...]:
    is_essential, routes_logs = container["essential"].flag(default=True), bool(container["firelensConfiguration"])
    return not is_awaited, is_essential, not routes_logs, bool(container["portMappings"])
