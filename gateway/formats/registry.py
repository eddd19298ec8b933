"""Each format's reader, for code that meets more than one format."""

from importlib import import_module
from typing import Protocol

from gateway.record.messages import Format, Reading
from gateway.settings import Settings

_PACKAGES = {Format.HL7: "hl7", Format.FHIR: "fhir", Format.DICOM: "dicom", Format.TABLE: "tables"}


class Reader(Protocol):
    def read(self, body: bytes) -> Reading: ...


class Readers:
    """A reader is loaded when its format is first met: a CSV file should not wait for the FHIR models."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._readers: dict[Format, Reader] = {}

    def of(self, format: Format) -> Reader:
        if format not in self._readers:
            module = import_module(f"gateway.formats.{_PACKAGES[format]}.reader")
            self._readers[format] = module.Reader(self._settings)
        return self._readers[format]

    def read(self, format: Format, body: bytes) -> Reading:
        return self.of(format).read(body)
