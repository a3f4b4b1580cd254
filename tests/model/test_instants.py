from datetime import timedelta, timezone

import pytest

from packhorse.model.instants import as_datetime, format_instant, parse_moment


@pytest.mark.parametrize("wall_s", [9_999_999 * 86_400, 1e17, float("inf")])
def test_a_time_beyond_any_date_is_shown_as_the_year_9999_in_any_time_zone(wall_s):
    assert format_instant(wall_s) == "9999-01-01T00:00:00Z"
    assert as_datetime(wall_s).astimezone(timezone(timedelta(hours=14))).year == 9999


def test_a_time_ago_is_limited_to_the_longest_duration():
    assert parse_moment("3650d ago", 2e9) == 2e9 - 3650 * 86_400
    with pytest.raises(ValueError, match="the longest duration"):
        parse_moment("9999999d ago", 2e9)
