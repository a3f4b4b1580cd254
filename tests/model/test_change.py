"""Each kind of change is declared once, and one that is not declared is never passed over."""

from typing import get_args

import pytest
from msgspec import Struct, structs
from sqlalchemy.dialects import sqlite

from packhorse.cell.cell import Cell
from packhorse.model.change import KINDS, Change, Counters, Snapshot
from packhorse.model.settings import Settings
from packhorse.store import writing


class Undeclared(Struct):
    pass


def test_the_declared_kinds_are_the_members_of_the_union():
    assert set(KINDS) == set(get_args(Change))


def test_no_two_kinds_share_a_tag_or_a_number():
    numbers = [kind.number for kind in KINDS.values() if kind.number is not None]
    assert (len({kind.tag for kind in KINDS.values()}), len(set(numbers))) == (len(KINDS), len(numbers))


def test_each_field_of_records_in_a_snapshot_belongs_to_a_kind():
    derived = {"counters", "earlier_specs", "pending_causes"}
    declared = {kind.snapshot_field for kind in KINDS.values() if kind.snapshot_field}
    assert {field.name for field in structs.fields(Snapshot)} == declared | derived


def test_the_cell_and_the_store_refuse_a_change_of_an_unknown_kind():
    with pytest.raises(AssertionError, match="Undeclared"):
        Cell(Snapshot(counters=Counters(salt=1)), Settings(), 0).apply(Undeclared())
    with pytest.raises(TypeError, match="Undeclared is not a kind of change"):
        list(writing.statements(sqlite.dialect(), [Undeclared()]))
