"""Cells as people and spreadsheets write them: dates, times, numbers, patient numbers, patterns."""

import calendar
import re
import unicodedata
from contextlib import suppress
from datetime import date, datetime, time
from enum import StrEnum
from functools import lru_cache

from gateway.record.findings import Unreadable
from gateway.record.identity import OLDEST_YEARS
from gateway.terminology import synonyms, units
from ml.clinical.grids import Pattern


class DateOrder(StrEnum):
    DMY = "dmy"
    MDY = "mdy"


class AmbiguousDate(Unreadable):
    """A date that only the order of day and month would settle."""


_EMPTY = frozenset({"", "-", "--", ".", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"})
_MONTHS = {name.lower(): number for number, name in enumerate(calendar.month_name) if name}
_TIME = re.compile(r"(\d{1,2}):(\d\d(?::\d\d(?:[.,]\d+)?)?) ?([ap]m)? ?(z|utc|[+-]\d\d(?::?\d\d)?)?", re.I)
_DATE_AND_TIME = re.compile(r"(.+?)(?:T|,? +)(\d{1,2}:\d\d.*)")
_YEAR_FIRST = re.compile(r"(\d{4})([-/. ]?)(\d\d|\d(?=[-/. ]))\2(\d\d|(?<=[-/. ])\d)")
_YEAR_LAST = re.compile(r"(\d{1,2})([-/.]) ?(\d{1,2})\2 ?(\d{4}|\d\d)")
_MONTH_NAMED = re.compile(
    r"(?:(\d{1,2})(?:st|nd|rd|th)?[-/. ]*([a-z]{3,9})|([a-z]{3,9})[-/. ]*(\d{1,2})(?:st|nd|rd|th)?(?!\d))"
    r"[-/., ]*(\d{4}|\d\d)",
    re.I,
)
# A comma before three digits marks decimals here: only a test's duration can reach a thousand.
_DECIMAL = re.compile(r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d{1,3})?", re.I)
_THOUSANDS = re.compile(r"[1-9][.,]\d{3}")
# A spreadsheet turns 24-2 into the 24th of February, 10-2 into either of two days, and 30-2 into a month.
_PATTERNS_AS_DATES = {
    Pattern.P24_2: re.compile(r"\d{4}-02-24|24[-. ]+feb|feb-24", re.I),
    Pattern.P10_2: re.compile(r"\d{4}-(?:02-10|10-02)|10[-. ]+feb|0?2-oct|oct-0?2", re.I),
    Pattern.P30_2: re.compile(r"\d\d30-02-01|feb-30", re.I),
}


def plain(cell: str) -> str:
    """Without padding, and with full-width letters and digits made ordinary. Empty if it holds no value."""
    text = unicodedata.normalize("NFKC", cell).strip().rstrip("\0").replace("\N{MINUS SIGN}", "-")
    return "" if text.lower() in _EMPTY else text


def patient_number(text: str) -> str:
    if re.fullmatch(r"\d(?:[.,]\d+)?e\+\d+", text, re.I):
        raise Unreadable(f"a spreadsheet has rounded {text}; format the column as text and export it again")
    if not text.isprintable() or len(text) > 200 or re.fullmatch(r"#[A-Z/0]+[!?]", text):
        raise Unreadable(f"{text[:40]!r} is not a patient number")
    # pandas writes 27 as 27.0 once its column has an empty cell.
    return text[:-2] if re.fullmatch(r"\d+\.0", text) else text


def measure(name: str, text: str, unit: str) -> float | None:
    if name == "duration_s" and not unit and _THOUSANDS.fullmatch(text):
        raise Unreadable(f"{text} could have decimals or thousands; write whole seconds, or 5:32")
    value = decimal(text)
    return units.parse(name, text, unit) if value is None else units.convert(name, value, unit)


def decimal(text: str) -> float | None:
    return float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None


@lru_cache(maxsize=8192)
def point(cell: str) -> float | None:
    text = plain(cell)
    value = decimal(text)
    return units.point(text) if value is None else value


def age(text: str) -> float:
    years = decimal(re.sub(r" ?y(?:ears?|rs?)?$", "", text, flags=re.I))
    if years is None or not 0 <= years <= OLDEST_YEARS:
        raise Unreadable(f"{text[:40]!r} is not an age in years")
    return years


@lru_cache(maxsize=1024)
def pattern(text: str) -> Pattern:
    mangled = next((p for p, dates in _PATTERNS_AS_DATES.items() if dates.fullmatch(text)), None)
    if found := mangled or synonyms.one_test(text).pattern:
        return found
    raise Unreadable(f"{text[:40]!r} is not one of the patterns {', '.join(Pattern)}")


def order_shown(text: str) -> DateOrder | None:
    """The order of day and month, if this date can only be read one way. 24/01/02 may start with its year."""
    match = _YEAR_LAST.match(text)
    if not match or len(match[4]) < 4 or (int(match[1]) > 12) == (int(match[3]) > 12):
        return None
    return DateOrder.DMY if int(match[1]) > 12 else DateOrder.MDY


def clock(text: str) -> time:
    if match := _TIME.fullmatch(text):
        hour, half = int(match[1]), (match[3] or "").lower()
        if half and 1 <= hour <= 12:
            hour = hour % 12 + 12 * (half == "pm")
        with suppress(ValueError):
            return time.fromisoformat(f"{hour:02}:{match[2]}{(match[4] or '').upper().replace('UTC', 'Z')}")
    raise Unreadable(f"{text[:40]!r} is not a time of day, such as 14:30")


@lru_cache(maxsize=16384)
def moment(text: str, order: DateOrder | None) -> datetime:
    """An exam's date, at midnight where no time is given."""
    both = _DATE_AND_TIME.fullmatch(text[:80])
    year, month, day = _date_parts(both[1] if both else text, order)
    if year < 100:
        year += 1900 if year >= 70 else 2000
    return datetime.combine(_date(text, year, month, day), clock(both[2]) if both else time())


@lru_cache(maxsize=16384)
def birth_date(text: str, order: DateOrder | None, exam_year: int) -> date:
    both = _DATE_AND_TIME.fullmatch(text[:80])
    year, month, day = _date_parts(both[1] if both else text, order)
    if year < 100:
        years = [y for y in (1900 + year, 2000 + year) if 0 <= exam_year - y <= 110]
        if len(years) != 1:
            raise Unreadable(f"{text} could be in either century; write the year in full")
        year = years[0]
    if not 0 <= exam_year - year <= OLDEST_YEARS:
        raise Unreadable(f"{text} is after the exam, or more than {OLDEST_YEARS} years before it")
    return _date(text, year, month, day)


def _date(text: str, year: int, month: int, day: int) -> date:
    try:
        return date(year, month, day)
    except ValueError:
        raise Unreadable(f"{text} is not a date of the calendar") from None


def _date_parts(text: str, order: DateOrder | None) -> tuple[int, int, int]:
    if (match := _YEAR_FIRST.fullmatch(text)) and int(match[1]) >= 1800:
        return int(match[1]), int(match[3]), int(match[4])
    if match := _YEAR_LAST.fullmatch(text):
        first, second = int(match[1]), int(match[3])
        order = order or order_shown(text)
        if order is None and (first != second or len(match[4]) < 4):
            raise AmbiguousDate(
                f"{text} can be read in more than one way; say which with --date-order dmy or mdy"
            )
        return (int(match[4]), first, second) if order is DateOrder.MDY else (int(match[4]), second, first)
    if match := _MONTH_NAMED.fullmatch(text):
        word = (match[2] or match[3]).lower()
        if month := next((number for name, number in _MONTHS.items() if name.startswith(word)), None):
            return int(match[5]), month, int(match[1] or match[4])
    if re.fullmatch(r"\d{4,5}(?:[.,]\d+)?", text):
        # Workbooks count days from 1900 or from 1904, and a bare number does not say which.
        raise Unreadable(f"{text} is a number, not a date; in a spreadsheet, format the column as dates")
    raise Unreadable(f"{text[:40]!r} is not a date, such as 2024-03-12")
