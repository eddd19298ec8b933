"""The settings of the DICOM reader and listener."""

from typing import Annotated

from pydantic import BeforeValidator, Field, StringConstraints

from gateway.settings import Section

OPV = "1.2.840.10008.5.1.4.1.1.80.1"
# A field takes some 10 to 30 KB. pydicom needs many times an object's size in memory.
LARGEST_OBJECT = 4 * 2**20

Title = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -\[\]-~]{1,16}$")]


def _titles(value: object) -> object:
    # A title may have a space in it.
    return [title.strip() for title in value.split(",")] if isinstance(value, str) else value


class DicomSettings(Section):
    dicom_callers: Annotated[tuple[Title, ...], BeforeValidator(_titles)] = ()
    # pynetdicom polls each association from two threads, which take time from the other listeners.
    dicom_max_associations: int = Field(default=16, gt=0)
    dicom_idle_seconds: float = Field(default=60, gt=0)
    # A perimeter's Issuer of Patient ID -> the authority's name in HL7.
    dicom_issuers: dict[str, str] = Field(default_factory=dict)
