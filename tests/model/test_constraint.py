import pytest
from hypothesis import given
from hypothesis import strategies as st

from packhorse.model.constraint import Constraint

MACHINE = {"zone": "a", "cores": "16", "kernel": "5.10.0-rc1", "machine": "web-07", "note": "this or that"}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("zone == a", True),
        ("zone=b", False),
        ("zone != a", False),
        ("rack != r1", True),
        ("zone in (b, 'a')", True),
        ("zone NOT IN (a,b)", False),
        ("rack not in (r1)", True),
        ("zone exists", True),
        ("rack exists", False),
        ("rack not exists", True),
        ("cores > 9", True),
        ("cores <= 15.5", False),
        ("zone < 5", False),
        ("rack >= 0", False),
        ("kernel version >= 5.9", True),
        ("kernel version == 5.10", True),
        ("kernel < 5.9.3", False),
        ("kernel >= v5", True),
        ("machine matches web-0[5-9]", True),
        ("machine not matches web-*", False),
        ("zone == b or cores >= 16", True),
        ('note == "this or that"', True),
    ],
)
def test_a_constraint_holds_as_written_and_reads_back_the_same(text, holds):
    constraint = Constraint.parse(text)
    assert any(test.passes(MACHINE.get(test.key)) for test in constraint.any_of) == holds
    assert Constraint.parse(str(constraint)) == constraint


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "KEY == VALUE"),
        ("zone in a, b", "round brackets"),
        ("zone == a and rack == b", "item of its own"),
        ("zone == a or", "cannot read"),
        ("memory > 8Gi", "plain numbers or versions"),
        ("kernel version > new", "not a version"),
        ("machine matches ^web$", "not a regular expression"),
    ],
)
def test_a_wrong_constraint_gets_advice(text, advice):
    with pytest.raises(ValueError, match=advice):
        Constraint.parse(text)


def test_a_glob_that_would_stall_a_regular_expression_is_evaluated_quickly():
    [test] = Constraint.parse("machine matches " + "*a" * 100 + "b").any_of
    assert not test.passes("a" * 253)


@given(
    st.lists(st.sampled_from(["a", "or", "in", "not", "(", ")", ",", "==", "<", "1.2", "'", "exists", "version", " "]))
)
def test_any_constraint_that_parses_reads_back_the_same(words):
    try:
        constraint = Constraint.parse(" ".join(words))
    except ValueError:
        return
    assert Constraint.parse(str(constraint)) == constraint
