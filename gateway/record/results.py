"""One eye's result as it is stored: the assessment, and what ties it to the record."""

from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from gateway.record import reviews
from gateway.record.facts import Review
from gateway.record.identity import PatientId
from ml.clinical.exams import Eye
from ml.results import Assessment, Flag, FlagCode, Model, Priority

# A backlog must not flood the clinic with eyes that it no longer follows.
FOLLOWED_FOR = timedelta(days=730)
_ORDER = {code: len(FlagCode) - order for order, code in enumerate(FlagCode)}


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
    unreviewed: list[FlagCode] = []  # the findings that the review does not cover

    @property
    def was_reviewed(self) -> bool:
        """Whether the reviewer saw this very result. A Task stays closed over exams that change little."""
        review = self.review
        return (
            self.task is TaskState.REVIEWED and review is not None and reviews.is_of(review, self.assessment)
        )

    def reasons(self, models: Collection[Model] = tuple(Model)) -> list[Flag]:
        """What its Task is for, most pressing first."""
        return [] if self.withdrawn else [f for f in self.assessment.flags_of(models) if f.opens_task]

    def focus(self, models: Collection[Model] = tuple(Model), general: Model = Model.PROGRESSION) -> Model:
        """The model that raised the most pressing reason, or else `general`."""
        return next((flag.code.spec.model or general for flag in self.reasons(models)), general)

    def task_for(self, models: Collection[Model]) -> TaskState | None:
        """A model that runs silently neither opens a Task, nor opens a reviewed one again."""
        if self.task is None or set(models) == set(Model):
            return self.task
        shown = {flag.code for flag in self.reasons(models)}
        if not shown:
            return TaskState.CANCELLED
        if self.task is TaskState.OPEN and self.unreviewed and shown.isdisjoint(self.unreviewed):
            return TaskState.REVIEWED
        return self.task


class Version(Struct, frozen=True):
    eye_id: str
    number: int
    created: datetime
    result: Result


def eye_id(patient_id: str, eye: Eye) -> str:
    return f"{patient_id}-{eye.lower()}"


def with_former_priorities(result: Result) -> Result:
    """A result that has no priority, with each flag calling for what it did when it was stored."""
    flags = [
        replace(flag, priority=reviews.FORMER_PRIORITIES.get(flag.code)) for flag in result.assessment.flags
    ]
    return replace(result, assessment=replace(result.assessment, flags=flags))


def task_state(
    assessment: Assessment, review: Review | None, unreviewed: Sequence[FlagCode], deceased: bool
) -> TaskState | None:
    if not unreviewed:
        return TaskState.REVIEWED if review else None
    followed = not deceased and date.today() - assessment.last_seen <= FOLLOWED_FOR
    return TaskState.OPEN if followed else None


def urgency(assessment: Assessment) -> float:
    """The priority's rank, and a fraction for the most pressing finding and the risk of rapid worsening."""
    code, called_for = next(iter(reviews.findings(assessment).items()), (None, Priority.WATCH))
    rapid = assessment.rapid_worsening.probability if assessment.rapid_worsening else 0.0
    return (assessment.priority or called_for).rank + ((_ORDER[code] if code else 0) + rapid) / (
        len(_ORDER) + 2
    )
