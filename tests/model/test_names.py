import pytest

from packhorse.model.names import did_you_mean


@pytest.mark.parametrize(
    ("typed", "meant"), [("wbe", "web"), ("bd", "db"), ("cup", "cpu"), ("WEB", "web"), ("replica", "replicas")]
)
def test_a_typo_gets_the_intended_word_as_a_suggestion(typed, meant):
    assert did_you_mean(typed, ["db", "web", "cpu", "gpu", "replicas"]) == f"did you mean `{meant}`?"


@pytest.mark.parametrize("typed", ["", "x", "queue"])
def test_a_word_that_is_close_to_no_choice_gets_no_suggestion(typed):
    assert did_you_mean(typed, ["db", "web"]) == ""
