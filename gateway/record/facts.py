"""What readers make of a message, and what people decide: immutable facts about one patient.

A patient's chart is a pure function of their set of facts, so neither the order of arrival nor a
duplicate can change it. Facts are stored as they are declared here: changing a tag or a field's name needs
a migration.
"""

from datetime import UTC, date, datetime
from enum import StrEnum

from msgspec import Struct

from gateway.record.findings import Findings
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Exam, Eye, Surgery
from ml.results import FlagCode, Priority

UNDATED = datetime.min.replace(tzinfo=UTC)


class _Fact(Struct, frozen=True, kw_only=True, omit_defaults=True):
    patient: PatientId  # as sent, even if that number has since been merged away
    at: datetime = UNDATED  # when the sender wrote the message, or the person decided; has an offset
    person: Person | None = None
    message: int | None = None  # the store fills this in when it loads the fact


class Demographics(_Fact, frozen=True, kw_only=True, tag="demographics"):
    """An update to the patient's details, and nothing else. It outranks the details sent with exams."""


class Status(StrEnum):
    PRELIMINARY = "preliminary"
    FINAL = "final"
    CORRECTED = "corrected"
    WITHDRAWN = "withdrawn"  # deleted, cancelled, or filed under the wrong patient


class ExamReport(_Fact, frozen=True, kw_only=True, tag="report"):
    """One version of one eye's exam. It has `exam` or `patch`, never both."""

    key: str  # the sender's name for the exam, with its namespace: "PERIMETER|VF8841"
    status: Status = Status.FINAL
    # A whole exam, which replaces earlier versions.
    exam: Exam | None = None
    # Laid over the earlier version, since an HL7 correction may hold only what changed. Empty and FINAL,
    # it makes a preliminary exam final. In a withdrawal, it holds what is known of the eye and date.
    patch: Findings | None = None
    reported: datetime | None = None  # when the result was issued or changed; has an offset
    clock: str = ""  # the exam's time of day as written, HHMMSS, which is known even where its zone is not
    # True where a key can only ever name one exam, as a FHIR id or DICOM UID does. An HL7 order number
    # may cover both eyes or several visits, so there the eye and date tell exams apart.
    exact_key: bool = False
    source: str | None = None  # "Observation/123" on the hospital's FHIR server, if it came from there
    # When this version was written to a FHIR resource. The last write wins, whatever its status.
    written: datetime | None = None
    # Set where `patch` is a partial result, such as an exam's MD alone, under an exact key of its own.
    # It names the report or panel that groups the partial results, and is empty if none does.
    part_of: str | None = None
    formerly: str | None = None  # its observation id under an earlier key, which decisions may still use


class Unread(_Fact, frozen=True, kw_only=True, tag="unread"):
    """An eye exam arrived but could not be read. A readable report of the same exam clears it."""

    key: str = ""
    eye: Eye | None = None
    day: date | None = None


class Merge(_Fact, frozen=True, kw_only=True, tag="merge"):
    """`patient` is retired in favour of `into`."""

    into: PatientId


class Procedure(_Fact, frozen=True, kw_only=True, tag="procedure"):
    key: str
    surgery: Surgery
    withdrawn: bool = False


class Decision(_Fact, frozen=True, kw_only=True):
    """A person's choice. The latest about a subject holds, so undoing one is another decision."""

    by: str
    note: str = ""
    undone: bool = False


class Exclusion(Decision, frozen=True, kw_only=True, tag="exclusion"):
    exam: str  # Exam.id


class Baseline(Decision, frozen=True, kw_only=True, tag="baseline"):
    eye: Eye
    day: date


class Review(Decision, frozen=True, kw_only=True, tag="review"):
    eye: Eye
    agrees: bool
    flags: frozenset[FlagCode]  # those that the clinician saw; a new one opens the review again
    priorities: dict[FlagCode, Priority] | None = None  # what each of those called for
    md: float | None = None  # the modelled one, where the result had no measured MD
    measured_md: float | None = None
    ten_two_md: float | None = None
    covers: date | None = None  # the day of the newest exam in it
    result: str | None = None  # a digest of the result that was on the screen


class Unmerge(Decision, frozen=True, kw_only=True, tag="unmerge"):
    """Cancels every merge of `patient` into `into`."""

    into: PatientId


Fact = Demographics | ExamReport | Unread | Merge | Procedure | Exclusion | Baseline | Review | Unmerge
