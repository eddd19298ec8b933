"""DICOM in the table of formats."""

import re
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from gateway.formats.adapter import Adapter, FileContext, Mention, Messages, Reader
from gateway.formats.dicom.settings import LARGEST_OBJECT, OPV
from gateway.settings import Settings

_OPENING = 1024
# The tag (0010,0020) in either byte order, then four bytes of type and length.
_PATIENT_ID = re.compile(rb"(?:\x10\x00\x20\x00|\x00\x10\x00\x20)(?:LO|(?=..\0\0))(.)(.)(?:\0\0)?", re.DOTALL)


class DicomAdapter(Adapter):
    def reader(self, settings: Settings) -> Reader:
        from gateway.formats.dicom import reader

        return reader.Reader(settings)

    def read_file(self, path: Path, context: FileContext) -> Messages:
        return context.read(split(path))

    def mentions(self, body: bytes) -> Iterator[Mention]:
        for tag in _PATIENT_ID.finditer(body):
            length = max(tag[1][0], tag[2][0])  # a number has at most 64 characters
            yield Mention(body[tag.end() : tag.end() + length].decode(errors="replace").strip(" \0"))

    def text(self, sent: bytes, most_bytes: int) -> str:
        import pydicom

        with suppress(Exception):  # damage can make pydicom raise anything
            return str(pydicom.dcmread(BytesIO(sent), force=True, stop_before_pixels=True))
        return sent[:most_bytes].decode(errors="replace")


def split(path: Path) -> Iterator[tuple[str, bytes]]:
    """A file is one message."""
    with path.open("rb") as file:
        # One byte over the limit is enough for the reader to refuse it, and still say whose it is.
        body = file.read(LARGEST_OBJECT + 1)
    # An export folder also holds scans of a gigabyte. Of those, only enough is kept to say what they were.
    yield "", body if OPV.encode() in body else body[:_OPENING]
