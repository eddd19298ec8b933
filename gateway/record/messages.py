"""A message as it arrived, and how it was read."""

from datetime import datetime
from enum import StrEnum

from msgspec import Struct

from gateway.record.facts import Fact
from gateway.record.states import State as State


class Format(StrEnum):
    HL7 = "hl7"
    FHIR = "fhir"
    DICOM = "dicom"
    TABLE = "table"  # one row


class Problem(Struct, frozen=True):
    where: str  # in the format's own terms: "OBX^6^5", "Observation.component[3]", "line 12, column md"
    cause: str  # may quote the message, so it is never logged
    code: str = ""  # the format's own error code

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


class Reading(Struct):
    """A reader never raises: it returns the facts it could read beside the problems it met."""

    sender: str = ""
    control_id: str = ""
    type: str = ""  # "ORU^R01", "Bundle"
    facts: list[Fact] = []
    problems: list[Problem] = []
    skipped: str = ""  # why there was nothing to read

    @property
    def state(self) -> State:
        return State.HELD if self.problems else State.READ if self.facts else State.SKIPPED


class StoredResource(Struct):
    """The last version of a FHIR resource, for later messages that refer to it, update it or delete it."""

    reference: str
    patient_id: str | None
    written: datetime
    digest: bytes
    filed: bytes
    content: bytes | None


class Arrival(Struct):
    """`body` must hold all that its format's reader needs, since a replay has nothing else."""

    format: Format
    body: bytes
    reading: Reading
    origin: str = ""  # the peer's address, or the file and line
    reply: bytes | None = None  # the ACK that is sent once this is committed
    kept: tuple[StoredResource, ...] = ()
    awaits: tuple[str, ...] = ()  # the FHIR resources that a held message refers to, yet to come


class Receipt(Struct, frozen=True):
    message_id: int
    duplicate: bool
