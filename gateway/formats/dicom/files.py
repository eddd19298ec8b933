"""A DICOM file is one message."""

from collections.abc import Iterator
from pathlib import Path

from gateway.formats.dicom.settings import LARGEST_OBJECT, OPV
from gateway.settings import Settings

_OPENING = 1024


def split(path: Path, settings: Settings) -> Iterator[tuple[str, bytes]]:
    with path.open("rb") as file:
        # One byte over the limit is enough for the reader to refuse it, and still say whose it is.
        body = file.read(LARGEST_OBJECT + 1)
    # An export folder also holds scans of a gigabyte. Of those, only enough is kept to say what they were.
    yield "", body if OPV.encode() in body else body[:_OPENING]
