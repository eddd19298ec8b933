"""What a clinician's review covers, and what opens an eye's Task again."""

from collections.abc import Iterable
from datetime import date

from msgspec.structs import replace

from gateway.record.facts import Review
from gateway.record.identity import PatientId, stable_id
from ml.clinical.exams import Exam, History, Kind
from ml.results import Assessment, FlagCode, Priority
from ml.verdict.limits import Limits

# About twice the test-to-test scatter of MD, and of a pressure: so large a change is a new picture.
REOPENING_LOSS_DB = 2.0
REOPENING_RISE_MMHG, REOPENING_FALL_MMHG = 5.0, 3.0
# Each costs an assessment, and a home tonometer can send a pressure every day for years.
_READING_DAYS = 30

# Release 0.2.0 stored no priorities. These are what its flags called for, in its results and its reviews.
FORMER_PRIORITIES = {FlagCode.POSSIBLY_NEUROLOGICAL: Priority.URGENT} | dict.fromkeys(
    (
        FlagCode.RAPID_WORSENING,
        FlagCode.ACCELERATION,
        FlagCode.PROGRESSION,
        FlagCode.SUDDEN_CHANGE,
        FlagCode.CENTRAL_LOSS,
        FlagCode.RNFL_THINNING,
        FlagCode.BLIND_SPOT_SIDE,
    ),
    Priority.REVIEW,
)


def findings(assessment: Assessment) -> dict[FlagCode, Priority]:
    """The flags that open a Task, most pressing first."""
    return {flag.code: flag.priority for flag in assessment.flags if flag.priority and flag.opens_task}


def review_of(
    found: Assessment, patient: PatientId, by: str, agrees: bool, note: str = "", days: Iterable[date] = ()
) -> Review:
    """`days` are those of the result's exams, since one that was left out may be the newest."""
    seen = findings(found)
    return Review(
        patient=patient,
        by=by,
        note=note,
        eye=found.eye,
        agrees=agrees,
        flags=frozenset(seen),
        priorities=seen,
        md=found.md.estimate if found.md and not found.measured else None,
        measured_md=found.measured.md if found.measured else None,
        ten_two_md=found.ten_two.measured.md if found.ten_two else None,
        covers=max([found.last_test, *days]),
        result=_digest(found),
    )


def _digest(found: Assessment) -> str:
    left_out = sorted(test.exam for test in found.left_out)
    flags = [(flag.code.value, str(flag.priority)) for flag in found.flags]
    return stable_id(found.summary, found.last_test, found.fields_used, left_out, flags)


def is_of(review: Review, found: Assessment) -> bool:
    """Whether the reviewer saw this very result, and not one that an exam or a decision has since changed."""
    if review.result is not None:
        return review.result == _digest(found)
    return found.priority is None and (review.covers is None or review.covers >= found.last_test)


def _later(history: History, review: Review) -> list[Exam]:
    covered = review.covers or date.max
    return [exam for exam in history.exams if exam.day > covered and exam.id not in history.excluded]


def _is_test(exam: Exam) -> bool:
    return exam.pattern is not None or exam.has(Kind.OCT)


def since_review(history: History, review: Review | None) -> list[History]:
    """The eye as it stood before each visit that the review did not cover."""
    later = _later(history, review) if review else []
    readings = sorted({exam.day for exam in later})[-_READING_DAYS:]
    visits = {exam.day for exam in later if _is_test(exam)}.union(readings)
    return [
        replace(
            history,
            exams=tuple(exam for exam in history.exams if exam.day < day),
            fellow=tuple(exam for exam in history.fellow if exam.day < day),
        )
        for day in sorted(visits)
        if day > history.exams[0].day
    ]


def _has_fallen(found: Assessment, review: Review) -> bool:
    pairs = (
        (review.md, found.md.estimate if found.md else None),
        (review.measured_md, found.measured.md if found.measured else None),
        (review.ten_two_md, found.ten_two.measured.md if found.ten_two else None),
    )
    return any(
        then is not None and now is not None and round(then - now, 2) >= REOPENING_LOSS_DB
        for then, now in pairs
    )


def _moved(history: History, review: Review, measure: str) -> tuple[list[float], list[float]]:
    """The readings of the last day that the review covered, and of the newest day if that is later."""
    readings = [e for e in history.exams if measure in e.values and e.id not in history.excluded]
    seen = [exam for exam in readings if exam.day <= (review.covers or date.max)]
    then, now = (
        [exam.values[measure] for exam in exams if exam.day == exams[-1].day]
        for exams in (seen, readings[len(seen) :])
    )
    return then, now


def _reading_is_worse(history: History, review: Review, limits: Limits) -> bool:
    """Whether a pressure, an acuity or the fovea has moved on from the one that was seen."""
    then, now = _moved(history, review, "iop")
    if now and max(now) >= limits.iop_urgent_mmhg:
        return True
    if then and now:
        risen = max(now) >= max(limits.iop_review_mmhg, max(then) + REOPENING_RISE_MMHG)
        if risen or min(now) <= min(limits.iop_low_mmhg, min(then)) - REOPENING_FALL_MMHG:
            return True
    then, now = _moved(history, review, "acuity_logmar")
    if then and now and min(now) - min(then) >= 1.5 * limits.acuity_fall_logmar:
        return True
    then, now = _moved(history, review, "fovea")
    return bool(then and now) and max(then) - max(now) >= limits.fovea_fall_db


def unreviewed(
    found: Assessment, review: Review | None, history: History, between: Iterable[Assessment], limits: Limits
) -> list[FlagCode]:
    """The findings that wait for a clinician. One that is as it was when it was reviewed is not raised again.

    `between` are the assessments of `since_review`. They are made afresh, and not read from the stored
    versions, which depend on how exams were batched.
    """
    now = findings(found)
    if review is None or _has_fallen(found, review) or _reading_is_worse(history, review, limits):
        return list(now)
    seen = review.priorities or {code: FORMER_PRIORITIES.get(code, Priority.REVIEW) for code in review.flags}
    # A finding that went, or eased, and has come back is a new one.
    stages = [seen, *map(findings, between)]
    # The repeat that was booked has been done, so a finding that still asks for one needs another.
    retested = any(map(_is_test, _later(history, review)))
    return [
        code
        for code, priority in now.items()
        if (retested and priority is Priority.REPEAT)
        or any(stage.get(code, Priority.STABLE).rank < priority.rank for stage in stages)
    ]
