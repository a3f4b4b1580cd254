"""The terms in which a kind of change is declared. The declarations themselves are in `change.py`."""

from enum import Enum, auto
from typing import Literal, NamedTuple


class Column(NamedTuple):
    """A column of a table, and the attribute of the change that fills it."""

    name: str
    type: Literal["text", "integer", "bigint", "double"]
    attribute: str = ""  # it may be dotted; the default is the column's own name


class Table(NamedTuple):
    """The change is a record. It is stored as JSON in one row of this table, and replaces the row with its key."""

    name: str
    key: tuple[Column, ...] = ()  # a table without a key has one row
    others: tuple[Column, ...] = ()  # further columns that SQL needs to see


class Delete(NamedTuple):
    """The change deletes the rows of a table in which each of these columns equals an attribute of the change."""

    table: str
    where: dict[str, str]
    below: bool = False  # the one column must instead be less than the attribute


class Storage(Enum):
    """How a change is stored, if it is neither a row of a `Table` nor a `Delete`."""

    NONE = auto()  # no table of state holds it
    CUSTOM = auto()  # `store/writing.py` has code of its own for it


class ChangeKind(NamedTuple):
    """All that the store, the standby feed, the recording and outside schedulers need to know of a kind of change.

    The tag, the number and the table are stored or sent. They never change, though the class may be renamed.
    """

    type: type
    tag: str  # its name in the standby feed and in an outside scheduler's sync
    storage: Table | tuple[Delete, ...] | Storage
    snapshot_field: str = ""  # the field of `Snapshot` that holds the records of this kind
    number: int | None = None  # its number in the recording for replay, which has each kind that steers placement
