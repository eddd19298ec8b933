"""The table of formats, for code that meets more than one."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from gateway.formats import fhir, tables
from gateway.formats.adapter import Adapter, Mention, Reader
from gateway.formats.dicom.adapter import DicomAdapter
from gateway.formats.fhir.adapter import FhirAdapter
from gateway.formats.hl7.adapter import Hl7Adapter
from gateway.formats.tables.adapter import TableAdapter
from gateway.record.identity import Authorities, PatientId
from gateway.record.messages import Format, Reading
from gateway.settings import Settings

FORMATS: dict[Format, Adapter] = {
    Format.HL7: Hl7Adapter(
        label="HL7",
        suffixes=(".hl7", ".er7"),
        opening=rb"(?:\xef\xbb\xbf)?[\s\0]*(?:MSH|FHS|BHS)\W",
        download_suffix="hl7",
        names_authority=True,
    ),
    Format.FHIR: FhirAdapter(
        label="FHIR JSON",
        suffixes=fhir.SUFFIXES,
        opening=rb"(?:\xef\xbb\xbf)?[\s\[]*\{",
        download_suffix="json",
        names_authority=True,
    ),
    Format.DICOM: DicomAdapter(
        label="DICOM",
        suffixes=(".dcm",),
        opening=rb".{128}DICM",
        download_suffix="dcm",
        names_authority=False,
    ),
    Format.TABLE: TableAdapter(
        label="CSV or a workbook",
        suffixes=(".csv", ".tsv", ".tab", *tables.WORKBOOKS),
        opening=None,
        download_suffix="json",
        names_authority=False,
    ),
}
if _missing := [format.name for format in Format if format not in FORMATS]:
    raise LookupError(f"these formats have no entry in FORMATS: {', '.join(_missing)}")


def format_of(path: Path) -> Format | None:
    """By the file's name or, since engines and perimeters often name files as they like, its first bytes."""
    for format, adapter in FORMATS.items():
        if path.suffix.lower() in adapter.suffixes:
            return format
    with path.open("rb") as file:
        start = file.read(1024)
    matches = [
        (match.end(), format)
        for format, adapter in FORMATS.items()
        if adapter.opening and (match := re.match(adapter.opening, start, re.DOTALL))
    ]
    # The longest match wins, since a DICOM preamble may begin like any other file.
    return max(matches)[1] if matches else None


class Readers:
    """Each format's reader, loaded when the format is first met."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._readers: dict[Format, Reader] = {}

    def of(self, format: Format) -> Reader:
        if format not in self._readers:
            self._readers[format] = FORMATS[format].reader(self._settings)
        return self._readers[format]

    def read(self, format: Format, body: bytes) -> Reading:
        return self.of(format).read(body)


class PatientSearch(NamedTuple):
    """Whether a raw message names a patient, for messages that were skipped or that no reader could read.

    Only the places that hold a patient's number count: a short number is also a threshold or an order number.
    """

    patients: Collection[PatientId]
    references: Collection[str]  # the addresses of their FHIR Patients
    known: Collection[str]  # all the authorities in use
    names: Authorities

    def needles(self) -> set[bytes]:
        """A message that has none of these in it is about someone else."""
        texts = [p.number for p in self.patients] + [r.rpartition("/")[2] for r in self.references]
        return {text.encode() for text in texts}

    def found(self, format: Format, body: bytes) -> bool:
        return any(map(self._is_theirs, FORMATS[format].mentions(body)))

    def _is_theirs(self, mention: Mention) -> bool:
        # An authority that Isopter has never stored may be a sender's own name for the patient's.
        authorities = set(map(self.names.name, mention.authorities)).intersection(self.known)
        return mention.address in self.references or any(
            p.number == mention.number and (not authorities or p.authority in authorities)
            for p in self.patients
        )
