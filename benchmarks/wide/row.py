"""Declares rows. A row is a generator that sets a cell up, and yields the action to time.

    @row("stop a job", 10_000, "tasks")
    def stop(cell: Cell, tasks: int) -> Actions:
        cell.start(inputs.service(cell.rng, "web", tasks))
        yield Action(calls.stop("web"), done=lambda: cell.runs(0))

The harness takes a new action for each measurement that changes the cell. When the generator has none left, the harness
removes the cell's jobs and starts the generator again. So a row with a costly set-up can yield in a loop instead. Any
other clean-up goes in a `finally` or `with` block.
"""

from collections.abc import Callable, Collection, Generator
from dataclasses import dataclass

from benchmarks.wide.cell import Cell, Layout
from benchmarks.wide.interfaces import INTERFACES, Call
from benchmarks.wide.layouts import EMPTY


class Action:
    """The calls to time, and the evidence that they did their work. At least one kind of evidence is required.

    `shows` lists words that the replies must hold, such as the names of jobs. `done` must be false before the calls,
    and the clock runs until it is true. `check` must be true afterwards, and is not timed. An action that has neither
    `done` nor `check` must leave the cell as it was, because it is repeated as it is.

    The calls are made in order, or by several `callers` at once.
    """

    def __init__(
        self,
        *calls: Call,
        shows: Collection[str] = (),
        done: Callable[[], object] | None = None,
        check: Callable[[], object] | None = None,
        callers: int = 1,
    ) -> None:
        if not (shows or done or check):
            raise ValueError("an action needs `shows`, `done` or `check`")
        self.calls, self.shows, self.done, self.check, self.callers = calls, shows, done, check, callers
        self.is_repeatable = not (done or check)

    def is_offered_by(self, interface: str) -> bool:
        return all(getattr(call, interface) for call in self.calls)


Actions = Generator[Action, None, None]
Script = Callable[[Cell, int], Actions]


@dataclass(frozen=True, eq=False)
class Row:
    topic: str
    name: str
    size: int
    unit: str
    layout: Layout
    interfaces: Collection[str]
    script: Script

    @property
    def title(self) -> str:
        return f"{self.topic}: {self.name}"


ROWS: list[Row] = []


def row(
    name: str, size: int, unit: str, layout: Layout = EMPTY, *, through: Collection[str] = INTERFACES
) -> Callable[[Script], Script]:
    """Declare a row with its usual size. Its topic is the name of its module.

    The row is timed in each interface that offers all its calls, unless `through` names fewer.
    """

    def declare(script: Script) -> Script:
        ROWS.append(Row(script.__module__.rpartition(".")[2], name, size, unit, layout, through, script))
        return script

    return declare
