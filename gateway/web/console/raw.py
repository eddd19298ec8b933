"""A stored message as lines that a person can read."""

import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec
from markupsafe import Markup, escape

from gateway.formats.fhir.incoming import envelope
from gateway.formats.hl7 import text
from gateway.formats.hl7.reader import Reader
from gateway.record.messages import Format
from gateway.settings import Settings

SUFFIXES = {Format.HL7: "hl7", Format.FHIR: "json", Format.DICOM: "dcm", Format.TABLE: "json"}
_MOST_BYTES = 400_000
_MOST_LINES, _LONGEST_LINE = 1000, 2000
_PLACE = re.compile(r"^([A-Z][A-Z0-9]{2})\^([0-9]{1,6})(?:\^([0-9]{1,3}))?", re.MULTILINE)
# Unicode has a visible sign for each control character.
_CONTROLS = {code: 0x2400 + code for code in range(32)}


def as_sent(format: Format, body: bytes) -> bytes:
    return envelope.unpack(body)[1] if format is Format.FHIR else body


def readable(format: Format, body: bytes, cause: str = "") -> list[Markup]:
    """A long message, or a long line such as an embedded PDF, is cut short, and says so."""
    lines = re.split(r"\r\n?|\n", _text(format, as_sent(format, body)).rstrip("\r\n"))
    shown = [
        (line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}… [cut short]").translate(_CONTROLS)
        for line in lines[:_MOST_LINES]
    ]
    marked = list(_segments(shown, cause)) if format is Format.HL7 else [escape(line) for line in shown]
    cut = len(lines) > _MOST_LINES or len(body) > _MOST_BYTES
    return [*marked, Markup("… [cut short: download the message for the rest]")] if cut else marked


def _segments(lines: list[str], cause: str) -> Iterator[Markup]:
    """Each field names itself under the pointer, and those that `cause` blames are marked."""
    blamed = {(name, int(n), int(field or 0)) for name, n, field in _PLACE.findall(cause)}
    separator = lines[0][3] if lines[0].startswith("MSH") and lines[0][3:] else "|"
    seen: Counter[str] = Counter()
    for line in lines:
        fields = line.split(separator)
        name = fields[0][:3]
        seen[name] += 1
        parts = []
        for place, field in enumerate(fields):
            number = place + (name == "MSH" and place > 0)  # MSH-1 is the separator itself
            tag = "mark" if (name, seen[name], number) in blamed else "i"
            named = f'<{tag} title="{escape(name)}-{number}">{escape(field)}</{tag}>'
            parts.append(named if tag == "mark" or (field and place) else escape(field))
        yield Markup(str(escape(separator)).join(parts))


def explained(settings: Settings, body: bytes) -> tuple[str, Sequence[object]]:
    """What `isopter inspect` shows of an HL7 message, under today's mappings."""
    from gateway.formats.hl7.inspection import explain

    reader = Reader(settings)
    heading, lines = explain(reader, reader.parse(body))
    return heading, lines[:_MOST_LINES]


def _text(format: Format, body: bytes) -> str:
    start = body[:_MOST_BYTES]
    if format is Format.HL7:
        return text.decode(start)[0]
    try:
        if format is Format.DICOM:
            import pydicom

            return str(pydicom.dcmread(io.BytesIO(body), force=True, stop_before_pixels=True))
        return msgspec.json.format(start, indent=1).decode()
    except Exception:  # whatever a message was held for, its page must open
        return start.decode(errors="replace")
