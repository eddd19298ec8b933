"""When a review stops covering an eye."""

from datetime import date, timedelta

import pytest
from msgspec.structs import replace

from gateway.record import reviews
from gateway.record.facts import ExamReport, Review
from gateway.record.results import Result, TaskState, task_state
from gateway.store import record, results
from ml.clinical.exams import Exam, Eye, History
from ml.results import Assessment, Flag, FlagCode, Interval, LeftOut, Measured, Model, Priority
from ml.verdict.limits import Limits
from tests.ops.records import assess
from tests.support.facts import A, arrival, field, review

DAY = date(2024, 3, 12)
FALL, TREND, RAPID = FlagCode.SUDDEN_CHANGE, FlagCode.PROGRESSION, FlagCode.RAPID_WORSENING
URGENT, REVIEW, REPEAT = Priority.URGENT, Priority.REVIEW, Priority.REPEAT


def pressure(mmhg, day):
    return Exam(Eye.OD, day, values={"iop": float(mmhg)})


def said(findings, md=-5.0, modelled=-4.0):
    return Assessment(
        eye=Eye.OD,
        bundle="1",
        last_test=DAY,
        fields_used=5,
        priority=next(iter(findings.values()), Priority.STABLE),
        summary="",
        measured=Measured(md, DAY, None),
        md=Interval(modelled, modelled - 1, modelled + 1),
        flags=[Flag(code, "", priority) for code, priority in findings.items()],
    )


def waiting(seen, now, later=(), between=()):
    made = seen if isinstance(seen, Review) else reviews.review_of(seen, A, "clinic", agrees=True)
    history = History(Eye.OD, (field(day=DAY), pressure(32, DAY), *later))
    return reviews.unreviewed(now, made, history, between, Limits())


@pytest.mark.parametrize(
    ("seen", "now", "expected"),
    [
        ({TREND: REVIEW}, {TREND: REVIEW}, []),
        ({FALL: REPEAT}, {FALL: REVIEW}, [FALL]),
        ({FALL: REVIEW}, {FALL: URGENT}, [FALL]),
        ({FALL: URGENT}, {FALL: REVIEW}, []),
        ({TREND: REVIEW}, {TREND: REVIEW, FALL: REPEAT}, [FALL]),
        ({TREND: REVIEW}, {TREND: REVIEW, FALL: Priority.WATCH}, []),
    ],
)
def test_only_a_finding_that_is_new_or_more_pressing_waits(seen, now, expected):
    assert waiting(said(seen), said(now)) == expected


def test_a_finding_that_eased_and_is_back_waits():
    assert waiting(said({FALL: URGENT}), said({FALL: URGENT}), between=[said({FALL: REVIEW})]) == [FALL]


def test_a_repeat_that_is_itself_doubtful_needs_another_but_a_pressure_is_no_repeat():
    both, later = said({TREND: REVIEW, FALL: REPEAT}), DAY + timedelta(30)
    assert waiting(both, both, [field(day=later)]) == [FALL]
    assert waiting(both, both, [pressure(30, later)]) == []


@pytest.mark.parametrize(("mmhg", "expected"), [(34, []), (37, [TREND]), (45, [TREND])])
def test_a_pressure_well_above_the_one_reviewed_waits(mmhg, expected):
    same = said({TREND: REVIEW})
    assert waiting(same, same, [pressure(mmhg, DAY + timedelta(7))]) == expected


def test_the_further_loss_that_counts_is_the_measured_one():
    seen = said({TREND: REVIEW})
    assert waiting(seen, said({TREND: REVIEW}, md=-7.0)) == [TREND]
    assert waiting(seen, said({TREND: REVIEW}, md=-6.9, modelled=-6.5)) == []


def test_a_review_with_no_priorities_covers_what_its_flags_then_called_for():
    flags = frozenset({FlagCode.POSSIBLY_NEUROLOGICAL, FALL})
    old = Review(patient=A, by="clinic", eye=Eye.OD, agrees=True, flags=flags, md=-4.0, covers=DAY)
    same = {FlagCode.POSSIBLY_NEUROLOGICAL: URGENT, FALL: REVIEW}
    assert waiting(old, said(same, md=-9.0)) == []
    assert waiting(old, said(same, modelled=-6.0)) == list(same)
    assert waiting(old, said(same | {FALL: URGENT})) == [FALL]
    assert reviews.is_of(old, replace(said(same), priority=None)) and not reviews.is_of(old, said(same))


def test_a_silent_model_does_not_open_a_reviewed_task_again():
    found = said({RAPID: REVIEW, TREND: REVIEW})
    result = Result(patient=A, assessment=found, basis=[], task=TaskState.OPEN, unreviewed=[RAPID])
    assert result.task_for(list(Model)) is result.task_for([Model.RAPID_WORSENING]) is TaskState.OPEN
    assert result.task_for([Model.PROGRESSION]) is TaskState.REVIEWED
    assert result.task_for([Model.CENTRAL_FIELD]) is TaskState.CANCELLED


def fields(mds):
    return [field(md, day=date.today() - timedelta(100 * (len(mds) - n))) for n, md in enumerate(mds)]


def pressures(values):
    return [pressure(mmhg, date.today() - timedelta(10 * (len(values) - n))) for n, mmhg in enumerate(values)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "exams",
    [fields([-2.0] * 8 + [-12.0] + [-2.0] * 5 + [-12.0]), pressures([16] * 8 + [34] + [16] * 5 + [33])],
    ids=["fields", "pressures"],
)
def test_a_flag_that_goes_and_comes_back_opens_the_task_until_the_next_review(db, at_once, exams):
    def result():
        assess(db)
        return results.history(db, f"{A.id}-od")[0].result

    def send(some):
        record.commit(db, [arrival(ExamReport(patient=A, key=str(exam.day), exam=exam)) for exam in some])

    send(exams[:9])
    assert result().task is TaskState.OPEN
    record.decide(db, review(result()))
    assert (result().task, result().was_reviewed) == (TaskState.REVIEWED, True)
    send(exams[9:14])
    if not at_once:
        assert (result().reasons(), result().task, result().was_reviewed) == ([], TaskState.REVIEWED, False)
    send(exams[14:])
    assert result().task is TaskState.OPEN
    record.decide(db, review(result(), minute=2))
    assert result().task is TaskState.REVIEWED


@pytest.mark.parametrize(
    ("measure", "then", "same", "worse"),
    [("acuity_logmar", 0.8, 0.9, 2.7), ("fovea", 19.0, 17.0, 0.0), ("iop", 5.0, 4.0, 1.0)],
)
def test_a_reading_that_has_moved_on_since_the_review_opens_it_again(measure, then, same, worse):
    found = said({FALL: REVIEW})
    made = reviews.review_of(found, A, "clinic", agrees=True)
    for now, expected in (same, []), (worse, [FALL]):
        exams = (
            Exam(Eye.OD, DAY, values={measure: then}),
            Exam(Eye.OD, DAY + timedelta(30), values={measure: now}),
        )
        assert reviews.unreviewed(found, made, History(Eye.OD, exams), (), Limits()) == expected


def test_an_eye_whose_newest_test_was_left_out_is_still_followed():
    old, today = replace(said({FALL: REPEAT}), last_test=date(2015, 1, 5)), date.today()
    attending = replace(old, left_out=[LeftOut("exam", today, "false positives")])
    assert [task_state(found, None, [FALL], False) for found in (old, attending)] == [None, TaskState.OPEN]
