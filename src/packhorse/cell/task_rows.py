"""Lists a number for each of some assignments, such as its machine's row, so that NumPy can take them at once."""

from array import array
from collections.abc import Iterable, Iterator, Sequence, Set
from itertools import count

import numpy as np

from packhorse.cell.columns import Rows


class TaskRows:
    """A mapping from assignment ids to rows. The last entry fills the gap that a removal leaves."""

    __slots__ = ("_position", "_rows", "ids")

    def __init__(self, rows: dict[int, int]) -> None:
        self._position = {each: position for position, each in enumerate(rows)}
        self.ids = list(rows)  # in the order of `as_array`
        self._rows = array("q", rows.values())

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[int]:
        """Yield the ids in the order in which they were added."""
        return iter(self._position)

    def extend(self, assignment_ids: Sequence[int], rows: Iterable[int]) -> None:
        self._position.update(zip(assignment_ids, count(len(self.ids))))
        self.ids += assignment_ids
        self._rows.extend(rows)

    def discard(self, assignment_id: int) -> None:
        if (position := self._position.pop(assignment_id, None)) is not None:
            last_id, last_row = self.ids.pop(), self._rows.pop()
            if last_id != assignment_id:
                self._position[last_id], self.ids[position], self._rows[position] = position, last_id, last_row

    def by_id(self) -> dict[int, int]:
        """Return the rows in the order in which the assignments were added."""
        return {each: self._rows[position] for each, position in self._position.items()}

    def as_array(self, without: Set[int]) -> Rows:
        """Return the rows in no particular order, apart from those of some assignments."""
        rows = np.array(self._rows, np.intp)
        return np.delete(rows, [self._position[each] for each in self._position.keys() & without]) if without else rows
