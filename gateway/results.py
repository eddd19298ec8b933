"""One eye's result as it is stored: the assessment, and what ties it to the record."""

from datetime import date, datetime, timedelta
from enum import StrEnum

from msgspec import Struct

from gateway.facts import Review
from gateway.identity import PatientId
from ml.clinical.exams import Eye
from ml.results import NEEDS_REVIEW, Assessment, FlagCode

# A backlog must not flood the clinic with eyes that it no longer follows.
FOLLOWED_FOR = timedelta(days=730)
# About twice the test-to-test scatter of MD: a fall this far changes a reviewed picture.
REOPENING_LOSS_DB = 2.0


class Destination(StrEnum):
    FHIR = "fhir"
    MLLP = "mllp"


class TaskState(StrEnum):
    OPEN = "open"
    REVIEWED = "reviewed"
    CANCELLED = "cancelled"  # was open, and no longer needs anyone


class Result(Struct, frozen=True, kw_only=True):
    patient: PatientId
    assessment: Assessment
    basis: list[str]  # the id of each exam's Observation, oldest first
    sources: dict[str, str] = {}  # those ids -> the hospital's own Observation, where it came from there
    withdrawn: bool = False  # the eye was merged away, or has no exams left; the rest is its last result
    deceased: bool = False
    task: TaskState | None = None
    review: Review | None = None


class Version(Struct, frozen=True):
    eye_id: str
    number: int
    created: datetime
    result: Result


def eye_id(patient_id: str, eye: Eye) -> str:
    return f"{patient_id}-{eye.lower()}"


def flags_for_review(assessment: Assessment) -> frozenset[FlagCode]:
    return NEEDS_REVIEW.intersection(flag.code for flag in assessment.flags)


def task_state(assessment: Assessment, review: Review | None, deceased: bool) -> TaskState | None:
    flags = flags_for_review(assessment)
    if review is not None:
        now = assessment.md
        fallen = now is not None and review.md is not None and review.md - now.estimate >= REOPENING_LOSS_DB
        if not flags or (flags <= review.flags and not fallen):
            return TaskState.REVIEWED
    followed = not deceased and date.today() - assessment.last_test <= FOLLOWED_FOR
    return TaskState.OPEN if flags and followed else None


def urgency(assessment: Assessment) -> float:
    """The most pressing flag for review decides; the risk of rapid worsening orders eyes that share it."""
    flags = flags_for_review(assessment)
    rank = max((len(FlagCode) - order for order, code in enumerate(FlagCode) if code in flags), default=0)
    return rank + (assessment.rapid_worsening.probability if assessment.rapid_worsening else 0.0)
