"""The tokenizer. It splits no further than it is asked to, and reads runs of OBX segments by column."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import Struct

from gateway.formats.hl7.errors import Error, Fault
from gateway.formats.hl7.text import STANDARD, decode, recode, unescape

MAX_SEGMENTS = 100_000
MAX_DELIMITERS = 2_000_000  # field separators, escapes and line ends
MAX_FIELD = 4096  # of a field that is read; documents and notes are not
HEADER_FIELDS = 19  # MSH is padded to these, its name included
LARGE = 64 * 1024

_NEXT_SEGMENT = re.compile(r"\r(?!OBX\|)(?=[A-Z][A-Z0-9]{2}(?:[|\r]|\Z))")
_BLANK = re.compile(r"\r\s+")
_HEADER = re.compile(r"MSH([^\w\s])([^\w\s]{1,6}?)(?=\1)", re.ASCII)
_DOCUMENT = re.compile(rb"\^(?i:base64|hex)\^")
OBX_WIDTH = 25


class Segment(Struct):
    fields: list[str]  # still escaped; the index is the field's number
    occurrence: int = 1
    codec: str = "utf-8"
    # The OBX segments that follow this one, unsplit, and the occurrence of the first.
    run: str = ""
    first_obx: int = 1

    @property
    def name(self) -> str:
        return self.fields[0]

    def where(self, field: int) -> str:
        return f"{self.fields[0]}^{self.occurrence}^{field}"

    def raw(self, field: int) -> str:
        raw = self.fields[field] if field < len(self.fields) else ""
        if len(raw) > MAX_FIELD:
            raise Fault(self.where(field), f"the field is over {MAX_FIELD} characters", Error.VALUE_TOO_LONG)
        return raw

    def text(self, field: int, number: int = 1) -> str:
        """One component of a field's first repetition."""
        return component(self.raw(field), number, self.codec)


class Order(Struct):
    obr: Segment
    orc: Segment | None
    segments: list[Segment]  # the OBR, and all that follows it up to the next

    def named(self, name: str) -> list[Segment]:
        # An ORC among the segments belongs to the next order.
        if name == "ORC":
            return [self.orc] if self.orc else []
        return [segment for segment in self.segments if segment.name == name]


def component(raw: str, number: int = 1, codec: str = "utf-8") -> str:
    if not raw or raw.isalnum():
        return raw if number == 1 else ""
    parts = raw.partition("~")[0].split("^", number)
    if len(parts) < number:
        return ""
    text = parts[number - 1].partition("&")[0].strip()
    return "" if text == '""' else unescape(text, codec)


class ObxTable:
    """An order's OBX segments, by column. Fields past `width` are left unsplit, which bounds its size."""

    def __init__(self, segments: list[Segment], width: int = OBX_WIDTH) -> None:
        run = "".join([segment.run for segment in segments])
        rows = [row.split("|", width) for row in run.split("\rOBX|")[1:]]
        self.first, self.count = segments[0].first_obx, len(rows)
        self._columns = list(zip_longest(*rows, fillvalue=""))

    def cell(self, index: int, field: int) -> str:
        return column[index] if (column := self.column(field)) else ""

    def column(self, field: int) -> tuple[str, ...]:
        """That field of every OBX, or nothing if none has it."""
        return self._columns[field - 1] if field <= len(self._columns) else ()


class Message(Struct):
    segments: list[Segment]  # all but OBX, starting with MSH
    delimiters: str = STANDARD  # as sent; the segments are in the standard ones
    fault: Fault | None = None  # why its text cannot be trusted
    batch: bool = False  # more messages follow the first

    def every_segment(self) -> Iterator[Segment]:
        for segment in self.segments:
            yield segment
            for number, row in enumerate(segment.run.split("\rOBX|")[1:], segment.first_obx):
                yield Segment(["OBX", *row.split("|")], number, segment.codec)


def parse(body: bytes, codec: str | None = None) -> Message:
    """Raises a Fault only where there is no header to answer. `codec` overrides MSH-18."""
    fault = None
    if len(body) > LARGE:
        body = _without_documents(body)
    text, codec, garbled = decode(body, codec)
    if garbled:
        fault = Fault("MSH^1^18", garbled, Error.TABLE_VALUE_NOT_FOUND)
    delimiters = STANDARD if text.startswith("MSH|^~\\&|") else _delimiters(text)
    if len(text) > LARGE and sum(map(text.count, {"\r", "\n", "\\", *delimiters[::3]})) > MAX_DELIMITERS:
        text = text[:LARGE]
        fault = Fault("", f"the message has over {MAX_DELIMITERS:,} fields and lines", Error.VALUE_TOO_LONG)
    if "\n" in text:
        text = text.replace("\r\n", "\r").replace("\n", "\r")
    text = _BLANK.sub("\r", text)
    if not text.startswith("MSH|^~\\&|"):
        text = recode(text, delimiters, STANDARD)

    # A line that begins no segment stays with the one before: senders leave line breaks in notes and PDFs.
    blocks = _NEXT_SEGMENT.split(text.rstrip("\r \t\0\x1a"), MAX_SEGMENTS)
    if len(text) > LARGE and len(blocks) + text.count("\rOBX|") > MAX_SEGMENTS:
        blocks = _NEXT_SEGMENT.split(text[:LARGE])
        fault = Fault("", f"the message has over {MAX_SEGMENTS:,} segments", Error.VALUE_TOO_LONG)
    segments = []
    seen: dict[str, int] = {}
    observations, previous = 1, ""
    for block in blocks:
        observations += previous.count("\rOBX|")
        head, previous = block, ""
        if (end := block.find("\rOBX|")) >= 0:
            head, previous = block[:end], block[end:]
        fields = head.split("|")
        seen[fields[0]] = occurrence = seen.get(fields[0], 0) + 1
        segments.append(Segment(fields, occurrence, codec, previous, observations))
    header = segments[0].fields
    header.insert(1, "|")
    if len(blocks[0]) - len(segments[0].run) > MAX_FIELD:
        raise Fault("MSH^1", f"the header is over {MAX_FIELD} characters", Error.VALUE_TOO_LONG)
    header += [""] * (HEADER_FIELDS - len(header))
    return Message(segments, delimiters, fault, seen["MSH"] > 1)


def _delimiters(text: str) -> str:
    header = _HEADER.match(text)
    if header is None:
        cause = "MSH-1 and MSH-2 are not delimiters" if text[:3] == "MSH" else "it does not start with MSH"
        raise Fault("MSH^1", f"this is not an HL7 message: {cause}", Error.SEGMENT_SEQUENCE_ERROR)
    # Messages pasted from source code arrive with the backslash doubled.
    return "".join(dict.fromkeys(header[1] + header[2]))


def _without_documents(body: bytes) -> bytes:
    """The message less the data of its ED values, which is never read and would be copied at every step."""
    kept: list[bytes] = []
    start = 0
    while len(kept) < 1000 and (marker := _DOCUMENT.search(body, start)):
        kept.append(body[start : marker.end()])
        start = len(body)
        for ending in b"|", b"\r", b"\n":
            if (found := body.find(ending, marker.end(), start)) >= 0:
                start = found
    return b"".join([*kept, body[start:]])
