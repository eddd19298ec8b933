import operator
from datetime import UTC, date, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.formats.fhir.terms import search_token
from gateway.web.fhir_api import search_values

COMPARISONS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}


def holds(spans, value):
    return any(span.holds(value) for span in spans)


@given(st.text(min_size=1), st.text(min_size=1))
def test_any_identifier_survives_escaping(system, value):
    written = search_token(system, value)
    assert [search_values.token(piece) for piece in search_values.split(f"{written},{written}", ",")] == [
        (system, value)
    ] * 2


@given(st.sampled_from(list(COMPARISONS)), st.integers(0, 10_000), st.integers(-2, 2))
def test_a_number_is_compared_as_it_is_shown(prefix, hundredths, gap):
    shown, asked = Decimal(hundredths + gap) / 100, Decimal(hundredths) / 100
    stored = float(shown / 100) * 100  # with the error of its way through the store
    assert holds(search_values.number(f"{prefix}{asked}", 1e-4), stored) == COMPARISONS[prefix](shown, asked)


@pytest.mark.parametrize(
    ("text", "inside", "outside"),
    [
        ("30", [29.5, 30.49], [29.49, 30.5]),
        ("eq30.0", [29.95, 30.04], [29.9, 30.05]),
        ("ne30", [29.4, 30.5], [30]),
        ("ap30", [27, 32.9], [26.9, 33.1]),
        ("3e1", [25, 34], [24, 35]),
    ],
)
def test_a_plain_number_covers_what_its_precision_does(text, inside, outside):
    spans = search_values.number(text, 1e-4)
    assert [holds(spans, v) for v in inside + outside] == [True] * len(inside) + [False] * len(outside)


@pytest.mark.parametrize(
    ("text", "days"),
    [
        ("2024", "28 29 1"),
        ("2024-02", "28 29"),
        ("2024-02-29", "29"),
        ("ne2024-02-29", "28 1"),
        ("gt2024-02", "1"),
        ("ge2024-02-29", "29 1"),
        ("lt2024-02-29", "28"),
        ("le2024-02-29", "28 29"),
        ("sa2024-02-28", "29 1"),
        ("eb2024-03", "28 29"),
        ("2024-02-29T12:00:00Z", ""),
        ("gt2024-02-29T12:00:00Z", "29 1"),
        ("lt2024-02-29T12:00:00 05:00", "28 29"),
        ("sa2024-02-29T12:00:00Z", "1"),
        ("eb2024-02-29T12:00", "28"),
    ],
)
def test_a_day_matches_by_the_rules_of_ranges(text, days):
    spans, around = (
        search_values.period(text, None).days(),
        [date(2024, 2, 28), date(2024, 2, 29), date(2024, 3, 1)],
    )
    assert " ".join(str(day.day) for day in around if holds(spans, day)) == days


def test_a_time_with_no_offset_is_in_the_clinics_zone():
    spans = search_values.period("2024-07-01", ZoneInfo("America/New_York")).instants()
    assert [holds(spans, datetime(2024, 7, 2, hour, tzinfo=UTC)) for hour in (3, 4)] == [True, False]


@given(
    st.from_regex(
        r"(ap|gt)?\d{4}(-\d\d(-\d\d(T\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[+-]\d\d:\d\d)?)?)?)?", fullmatch=True
    )
)
def test_a_date_is_read_or_refused_with_its_form(text):
    try:
        period = search_values.period(text, None)
    except ValueError as refusal:
        assert "such as" in str(refusal)
    else:
        assert period.start < period.end and period.days()
