import datetime
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock import InputError, Resources
from oarlock._model.duration import format_duration, parse_duration
from oarlock._model.quantity import parse_quantity

quick = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("500m", Fraction(1, 2)),
        ("0.5Gi", 2**29),
        ("1e3", 1000),
        ("1E3", 1000),
        ("1E", 10**18),
        ("1Ei", 2**60),
        ("1e-3", Fraction(1, 1000)),
        ("+.5k", 500),
        ("5.", 5),
        ("129M", 129_000_000),
        ("100u", Fraction(1, 10_000)),
        ("0.1n", Fraction(1, 10**9)),
        ("1e-999999999", Fraction(1, 10**9)),
        ("9007199254740993", 2**53 + 1),
        (0.1, Fraction(1, 10)),
        ("-1", -1),
        ("4GB", 4 * 10**9),
        ("4 gb", 4 * 10**9),
        ("4 G", 4 * 10**9),
        ("512mb", 512 * 10**6),
        ("2KB", 2000),
        ("4GiB", 2**32),
        ("4 Gi", 2**32),
        ("4gi", 2**32),
        ("100 bytes", 100),
    ],
)
def test_quantities_are_exact(text, value):
    assert parse_quantity(text) == value


@pytest.mark.parametrize(
    "text",
    ["", ".", "Gi", "1e", "1K", "1i", "1e3Gi", "1,5", "0x10", "1_0", "\u0661", "nan", True, None],
)
def test_bad_quantities_are_refused(text):
    with pytest.raises(InputError, match="not a quantity"):
        parse_quantity(text)


@pytest.mark.parametrize("text", ["8Ei", "1e19", "1e999999999"])
def test_huge_quantities_are_refused(text):
    with pytest.raises(InputError, match="too large"):
        parse_quantity(text)


@pytest.mark.parametrize("text", ["2g", "2 g"])
def test_a_near_miss_offers_both_units(text):
    with pytest.raises(InputError, match=r"write 2G \(powers of 1000\) or 2Gi"):
        parse_quantity(text)


def test_requests_add_without_rounding():
    assert Resources(cpu="500m") * 4 == Resources(cpu=2)
    assert Resources({"nvidia.com/gpu": 1}) + Resources(gpu=1) == Resources(gpu=2)


@quick
@given(st.sampled_from(["cpu", "memory"]), st.integers(0, 2**62))
def test_resources_read_back_as_written(name, milli):
    resources = Resources.from_milli({name: milli})
    assert Resources(resources.quantities()) == resources


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *[("2h", 7200), ("1h30m", 5400), ("1.5d", 129600), ("250ms", 0.25), (90, 90)],
        *[("1h 5s", 3605), ("90 min", 5400), ("2 hours", 7200), ("2H", 7200), ("1H30M", 5400)],
        *[("1 hour, 30 minutes", 5400), ("2 weeks", 14 * 86400), ("PT1H30M", 5400)],
        *[("1:30:00", 5400), ("48:00:00", 172800), (datetime.time(1, 30), 5400)],
        *[("1-12", 129600), ("1-00:30", 88200), ("2-00:00:01", 172801)],
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize(
    "text",
    ["", "h", "-1s", "1:30", "1:90:00", "1-2", "2M", "2 months", "5x", "1e9", True, "99999d"],
)
def test_bad_durations_are_refused(text):
    with pytest.raises(InputError):
        parse_duration(text)


@quick
@given(st.integers(0, 10**11))
def test_durations_read_back_as_written(milliseconds):
    assert parse_duration(format_duration(milliseconds / 1000)) == milliseconds / 1000
