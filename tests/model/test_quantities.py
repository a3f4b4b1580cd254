import pytest
from hypothesis import given
from hypothesis import strategies as st

from packhorse.model import quantities as q


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (q.parse_cpu, "0.5", 500),
        (q.parse_cpu, "500m", 500),
        (q.parse_cpu, "2 cores", 2000),
        (q.parse_cpu, "1.001", 1001),
        (q.parse_gpu, "0.25", 250),
        (q.parse_gpu, "8", 8000),
        (q.parse_size, "512Mi", 512 * 2**20),
        (q.parse_size, "512mi", 512 * 2**20),
        (q.parse_size, "512 MiB", 512 * 2**20),
        (q.parse_size, "100M", 10**8),
        (q.parse_size, "1.5 GB", 1_500_000_000),
        (q.parse_bandwidth, "100Mbit", 10**8),
        (q.parse_bandwidth, "1 Gbps", 10**9),
        (q.parse_bandwidth, "10MB/s", 8 * 10**7),
        (q.parse_bandwidth, "10Mb/s", 10**7),
        (q.parse_duration, "1h30m", 5400),
        (q.parse_duration, "2 minutes", 120),
        (q.parse_duration, "250ms", 0.25),
        (q.parse_duration, "3650d", q.LONGEST_DURATION_S),
    ],
)
def test_amounts_are_parsed_in_their_usual_spellings(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text", "advice"),
    [
        (q.parse_size, "100m", "did you mean 100Mi"),
        (q.parse_size, "512", "did you mean 512Mi"),
        (q.parse_size, "4", "did you mean 4Gi"),
        (q.parse_size, "268435456", "did you mean 256Mi"),
        (q.parse_size, "-1Gi", "negative"),
        (q.parse_size, "1,5Gi", "comma"),
        (q.parse_size, "9e99Gi", "largest"),
        (q.parse_cpu, "nan", "not an amount"),
        (q.parse_cpu, "0.0001", "thousandth"),
        (q.parse_cpu, "1Gi", "not a unit of CPU"),
        (q.parse_gpu, "1.5", "write 1 or 2"),
        (q.parse_bandwidth, "100", "100Mbit"),
        (q.parse_duration, "30", "did you mean 30s"),
        (q.parse_duration, "-5s", "not a duration"),
        (q.parse_duration, "9999999d", "the longest duration, 3650d"),
        (q.parse_duration, "3650d1ms", "the longest duration, 3650d"),
    ],
)
def test_a_wrong_amount_gets_advice(parse, text, advice):
    with pytest.raises(q.QuantityError, match=advice):
        parse(text)


@given(st.integers(0, 2**50))
def test_a_formatted_amount_parses_back_exactly(amount):
    assert q.parse_size(q.format_size(amount)) == amount
    assert q.parse_bandwidth(q.format_bandwidth(amount)) == amount
    seconds = amount % (1000 * q.LONGEST_DURATION_S) / 1000
    assert q.parse_duration(q.format_duration(seconds)) == seconds


@given(st.text("0123456789.eE+-,_ mMiGKBbsh/t", max_size=30))
def test_any_text_gives_an_amount_or_advice(text):
    for parse in (q.parse_cpu, q.parse_gpu, q.parse_size, q.parse_bandwidth, q.parse_duration):
        try:
            amount = parse(text)
        except q.QuantityError:
            continue
        assert amount >= 0
