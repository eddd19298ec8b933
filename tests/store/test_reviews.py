"""When a review stops covering an eye."""

from datetime import date, timedelta

import pytest

from gateway.record.facts import ExamReport, Review
from gateway.record.results import TaskState, flags_for_review
from gateway.store import record, results
from ml.clinical.exams import Eye
from ml.results import NEEDS_REVIEW
from tests.ops.records import assess
from tests.support.facts import A, arrival, at, field


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("at_once", [False, True])
def test_a_flag_that_goes_and_comes_back_opens_the_task_until_the_next_review(db, at_once):
    mds = [-2.0] * 8 + [-12.0] + [-2.0] * 5 + [-12.0]
    exams = [field(md, day=date.today() - timedelta(100 * (len(mds) - n))) for n, md in enumerate(mds)]

    def result():
        assess(db)
        return results.history(db, f"{A.id}-od")[0].result

    def send(some):
        record.commit(db, [arrival(ExamReport(patient=A, key=str(exam.day), exam=exam)) for exam in some])

    def review(minute, newest):
        # Of every flag and of no MD, so that nothing else can open the Task.
        said = {"by": "clinician", "eye": Eye.OD, "agrees": False, "flags": NEEDS_REVIEW}
        record.decide(db, Review(patient=A, at=at(minute), covers=newest.day, **said))

    send(exams[:9])
    assert result().task is TaskState.OPEN
    review(1, exams[8])
    assert result().task is TaskState.REVIEWED
    send(exams[9:14])
    if not at_once:
        assert (flags_for_review(result().assessment), result().task) == (set(), TaskState.REVIEWED)
    send(exams[14:])
    assert result().task is TaskState.OPEN
    review(2, exams[14])
    assert result().task is TaskState.REVIEWED
