"""HL7's timestamps: YYYY[MM[DD[HH[MM[SS[.S]]]]]][+/-ZZZZ], where the length gives the precision."""

import re
from datetime import date, datetime, timezone, tzinfo

from gateway.formats.hl7.errors import Fault
from gateway.formats.hl7.message import Segment

_STAMP = re.compile(r"[0-9]{8}(?:[0-9]{6}(?:\.[0-9]{1,9})?|[0-9]{4}|[0-9]{2})?(?:[+-][01][0-9][0-5][0-9])?")


def moment(text: str, zone: tzinfo | None) -> tuple[date, datetime | None]:
    """The day as written, and the time if it has both an hour and an offset. Raises ValueError."""
    if not _STAMP.fullmatch(text):
        raise ValueError
    if not text[8:9].isdecimal():
        return date.fromisoformat(text[:8]), None
    time = datetime.fromisoformat(f"{text[:8]}T{text[8:]}")
    if not 1 < time.year < 9999:
        return time.date(), None  # placeholders, which overflow when they are compared
    if time.tzinfo:
        return time.date(), time
    if zone is None:
        return time.date(), None
    # An hour that the autumn repeats is taken as its first pass.
    return time.date(), time.replace(tzinfo=timezone(zone.utcoffset(time)))  # type: ignore[arg-type]


def moment_at(segment: Segment, field: int, zone: tzinfo | None) -> tuple[date | None, datetime | None]:
    text = segment.text(field)
    try:
        return moment(text, zone) if text else (None, None)
    except ValueError:
        raise Fault(segment.where(field), not_a_date(text)) from None


def not_a_date(text: str) -> str:
    return f"{text[:40]!r} is not a date of the form YYYYMMDD[HHMM[SS]][+/-ZZZZ]"


def stamp(time: datetime | date) -> str:
    if not isinstance(time, datetime):
        return time.isoformat().replace("-", "")
    fraction = f".{time.microsecond // 100:04}" if time.microsecond else ""
    return f"{time:%Y%m%d%H%M%S}{fraction}{time:%z}"
