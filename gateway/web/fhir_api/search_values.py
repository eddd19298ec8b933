"""The values of FHIR's search parameters: tokens, references, numbers and dates, with their prefixes.

Each reader raises ValueError, with the form that it expects, for a value that it cannot read.
"""

import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from decimal import Decimal
from typing import NamedTuple

from gateway.store.search import Span

_PREFIX = "(eq|ne|gt|lt|ge|le|sa|eb|ap)?"
_NUMBER = re.compile(_PREFIX + r"(-?\d{1,20}(?:\.\d{1,20})?(?:[eE][+-]?\d{1,2})?)", re.ASCII)
# A "+" that the client did not escape arrives as a space.
_DATE = re.compile(
    _PREFIX + r"(\d{4})(?:-(\d\d)(?:-(\d\d)(?:T(\d\d:\d\d(:\d\d(\.\d{1,9})?)?)(Z|[-+ ]\d\d:\d\d)?)?)?)?",
    re.ASCII,
)


def split(text: str, separator: str) -> list[str]:
    """Split where the separator has no backslash before it. Escapes are kept."""
    pieces = [""]
    for piece in re.findall(r"\\.?|.", text, re.DOTALL):
        if piece == separator:
            pieces.append("")
        else:
            pieces[-1] += piece
    return pieces


def unescape(text: str) -> str:
    return re.sub(r"\\([\\,|$])", r"\1", text)


def token(text: str) -> tuple[str | None, str | None]:
    """The system and the code. None matches any, and an empty system only a code that has none."""
    match [unescape(piece) for piece in split(text, "|")]:
        case [code]:
            return None, code
        case [system, code] if system or code:
            return system, code or None
    raise ValueError("code, system|code or system|")


def reference(text: str, kind: str, base: str) -> str | None:
    """The id, or None for a resource of another type or on another server."""
    match unescape(text).removeprefix(f"{base}/").split("/"):
        case [id]:
            return id
        case [named, id] | [named, id, "_history", _] if named == kind:
            return id
    return None


def number(text: str, step: float) -> list[Span]:
    """The stored values that match, given that a value is shown rounded to `step`."""
    found = _NUMBER.fullmatch(text)
    if found is None:
        raise ValueError("a number, such as 30 or ge12.5")
    value = Decimal(found[2])
    # "30" stands for 29.5 up to 30.5, but "gt30" compares with 30 exactly.
    half = Decimal(5).scaleb(int(value.as_tuple().exponent) - 1)
    if found[1] == "ap":
        half = max(half, abs(value) / 10)
    grain = Decimal(str(step))

    def first_shown_from(bound: Decimal, inclusive: bool = True) -> float:
        steps = (bound / grain).to_integral_value("ROUND_CEILING" if inclusive else "ROUND_FLOOR")
        return float((steps + (not inclusive) - Decimal("0.5")) * grain)

    if found[1] in (None, "eq", "ne", "ap"):
        return _spans(found[1], first_shown_from(value - half), first_shown_from(value + half))
    return _spans(found[1], first_shown_from(value), first_shown_from(value, inclusive=False))


class Period(NamedTuple):
    """A date or time, which stands for all that its precision covers."""

    prefix: str | None
    start: datetime
    end: datetime
    timed: bool

    def instants(self) -> list[Span]:
        return _spans(self.prefix, self.start, self.end)

    def days(self) -> list[Span]:
        """For a value that is a whole day, on the calendar of the search's own offset."""
        first, last = self.start.date(), self.end.date()
        first_whole, past_last = _next_midnight(self.start), _next_midnight(self.end)
        match self.prefix:
            case "gt" | "eb":
                return _spans(self.prefix, first, last)
            case "ge" | "le" | "ap":
                return _spans(self.prefix, first, past_last)
            case "lt" | "sa":
                return _spans(self.prefix, first_whole, past_last)
        return _spans(self.prefix, first_whole, last)


def period(text: str, zone: tzinfo | None) -> Period:
    expected = ValueError("a date or time, such as 2024, ge2024-03-12 or lt2024-03-12T09:30:00Z")
    found = _DATE.fullmatch(text)
    if found is None:
        raise expected
    prefix, year, month, day, clock, seconds, fraction, offset = found.groups()
    try:
        written = f"{year}-{month or '01'}-{day or '01'}T{clock or '00:00'}{(offset or '').replace(' ', '+')}"
        start = datetime.fromisoformat(written)
        start = start if start.tzinfo else start.replace(tzinfo=zone or UTC)
        if clock:
            grain = 10.0 ** -min(6, len(fraction) - 1) if fraction else 1 if seconds else 60
            end = start + timedelta(seconds=grain)
        elif day:
            end = start + timedelta(1)
        else:
            end = (start + timedelta(31 if month else 366)).replace(day=1)
        if prefix == "ap":  # FHIR suggests a tenth of the way from now
            margin = abs(datetime.now(UTC) - start) / 10
            start, end = start - margin, end + margin
        # Days either side are looked at too, so the calendar's very ends are refused.
        (start - timedelta(3)).astimezone(UTC), (end + timedelta(3)).astimezone(UTC)
    except (ValueError, OverflowError):
        raise expected from None
    return Period(prefix, start, end, clock is not None)


def _next_midnight(moment: datetime) -> date:
    return moment.date() + timedelta(moment.time() != time.min)


def _spans(prefix: str | None, start: object, end: object) -> list[Span]:
    match prefix:
        case "ne":
            return [Span(None, start), Span(end, None)]
        case "gt" | "sa":
            return [Span(end, None)]
        case "ge":
            return [Span(start, None)]
        case "lt" | "eb":
            return [Span(None, start)]
        case "le":
            return [Span(None, end)]
    return [Span(start, end)]
