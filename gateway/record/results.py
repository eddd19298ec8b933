"""One eye's result as it is stored: the assessment, and what ties it to the record."""

from collections.abc import Iterable
from datetime import date, datetime, timedelta
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gateway.record.facts import Review
from gateway.record.identity import PatientId
from ml.clinical.exams import Eye, History, Kind
from ml.results import NEEDS_REVIEW, Assessment, FlagCode

# A backlog must not flood the clinic with eyes that it no longer follows.
FOLLOWED_FOR = timedelta(days=730)
# About twice the test-to-test scatter of MD: a fall this far changes a reviewed picture.
REOPENING_LOSS_DB = 2.0
_URGENCY = {code: len(FlagCode) - order for order, code in enumerate(FlagCode) if code in NEEDS_REVIEW}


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

    @property
    def was_reviewed(self) -> bool:
        """Whether the reviewer saw every exam in it. A Task stays closed over exams that change nothing."""
        covers = self.review.covers if self.review else None
        return self.task is TaskState.REVIEWED and (covers is None or covers >= self.assessment.last_test)


class Version(Struct, frozen=True):
    eye_id: str
    number: int
    created: datetime
    result: Result


def eye_id(patient_id: str, eye: Eye) -> str:
    return f"{patient_id}-{eye.lower()}"


def flags_for_review(assessment: Assessment) -> frozenset[FlagCode]:
    return NEEDS_REVIEW.intersection(flag.code for flag in assessment.flags)


def since_review(history: History, review: Review | None) -> list[History]:
    """The eye as it stood before each field or scan that the review did not cover."""
    if review is None or review.covers is None:
        return []
    covered = max(review.covers, history.exams[0].day)
    visits = {
        exam.day for exam in history.exams if exam.day > covered and (exam.pattern or exam.has(Kind.OCT))
    }
    return [
        replace(
            history,
            exams=tuple(exam for exam in history.exams if exam.day < day),
            fellow=tuple(exam for exam in history.fellow if exam.day < day),
        )
        for day in sorted(visits)
    ]


def task_state(
    assessment: Assessment, review: Review | None, deceased: bool, between: Iterable[Assessment] = ()
) -> TaskState | None:
    """`between` are the assessments of `since_review`. A flag that went and came back is a new one.

    They are made afresh, and not read from the stored versions, which depend on how exams were batched.
    """
    flags = flags_for_review(assessment)
    if review is not None:
        reviewed = review.flags.intersection(*map(flags_for_review, between))
        now = assessment.md
        fallen = now is not None and review.md is not None and review.md - now.estimate >= REOPENING_LOSS_DB
        if not flags or (flags <= reviewed and not fallen):
            return TaskState.REVIEWED
    followed = not deceased and date.today() - assessment.last_test <= FOLLOWED_FOR
    return TaskState.OPEN if flags and followed else None


def urgency(assessment: Assessment) -> float:
    """The most pressing flag for review decides; the risk of rapid worsening orders eyes that share it."""
    rank = max([_URGENCY.get(flag.code, 0) for flag in assessment.flags], default=0)
    return rank + (assessment.rapid_worsening.probability if assessment.rapid_worsening else 0.0)
