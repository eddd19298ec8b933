"""Plain values from a data set, in which anything may be absent or empty."""

import re
import struct
from collections.abc import Iterator
from datetime import date, datetime, time, tzinfo
from functools import cache
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VR
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag, Tag
from pydicom.values import convert_SQ

from gateway.record.findings import Unreadable


def text(data: Dataset, keyword: str) -> str:
    raw = _raw(data, keyword, "CS")
    written = raw.value.decode("latin-1") if raw and raw.value else str(_value(data, keyword) or "")
    return written.strip(" \0")


def number(data: Dataset, keyword: str) -> float | None:
    """Rounded, since a 32-bit float holds -4.12 as -4.1199999."""
    if (raw := _raw(data, keyword, "FL")) and len(raw.value or b"") == 4:
        return round(float(struct.unpack("<f" if raw.is_little_endian else ">f", raw.value or b"")[0]), 4)
    value = _value(data, keyword)
    if value is None or value == "":
        return None
    if not isinstance(value, int | float):
        raise Unreadable(f"{keyword} is not one number")
    return round(float(value), 4)


def _raw(data: Dataset, keyword: str, vr: str) -> RawDataElement | None:
    """The element as sent, if it has this type. A field has hundreds, and pydicom is slow to convert each."""
    tag, own_vr = _entry(keyword)
    raw = data.get_item(tag) if own_vr == vr else None
    return raw if isinstance(raw, RawDataElement) and raw.VR in (vr, None) else None


def _value(data: Dataset, keyword: str) -> Any:
    element = data.get(_entry(keyword)[0])
    return None if element is None else element.value


@cache
def _entry(keyword: str) -> tuple[BaseTag, str]:
    return Tag(keyword), dictionary_VR(keyword)


def items(data: Dataset, keyword: str) -> list[Dataset]:
    if (raw := _raw(data, keyword, "SQ")) and raw.value:
        known = data.original_character_set
        encodings = [known] if isinstance(known, str) else list(known)
        return list(convert_SQ(raw.value, raw.is_implicit_VR, raw.is_little_endian, encodings))
    return list(_value(data, keyword) or ())


def first(data: Dataset, keyword: str) -> Dataset:
    return found[0] if (found := items(data, keyword)) else Dataset()


def codes(data: Dataset, keyword: str) -> Iterator[tuple[str, str]]:
    """The value and meaning of each code in a sequence, those that qualify it included."""
    for item in items(data, keyword):
        if "CodeValue" in item:
            yield text(item, "CodeValue"), text(item, "CodeMeaning")
        for nested in "ProtocolContextSequence", "ContentItemModifierSequence", "ConceptCodeSequence":
            yield from codes(item, nested)


def day(data: Dataset, keyword: str) -> date | None:
    if not (written := text(data, keyword)):
        return None
    try:
        return date.fromisoformat(written.replace(".", ""))
    except ValueError:
        raise Unreadable(f"{keyword}: {written[:40]!r} is not a date") from None


def moment(data: Dataset, prefix: str, zone: tzinfo | None) -> datetime | None:
    """From a pair such as StudyDate and StudyTime, where both and the zone are known."""
    when, written = day(data, f"{prefix}Date"), text(data, f"{prefix}Time")
    if re.fullmatch(r"[+-]\d{4}", offset := text(data, "TimezoneOffsetFromUTC")):
        written, zone = written and written + offset, None
    try:
        found = datetime.combine(when, time.fromisoformat(written)) if when and written else None
    except ValueError:
        raise Unreadable(f"{prefix}Time: {written[:40]!r} is not a time") from None
    if found and zone and not found.tzinfo:
        found = datetime.fromisoformat(found.replace(tzinfo=zone).isoformat())
    return found if found and found.tzinfo else None
