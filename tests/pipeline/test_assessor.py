"""The assess job, against both databases."""

import tempfile
from datetime import date

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.record.chart import fold
from gateway.record.facts import Demographics, ExamReport, Exclusion, Merge, Unmerge
from gateway.record.identity import Person
from gateway.record.results import TaskState, eye_id
from gateway.record.reviews import findings
from gateway.settings import Settings
from gateway.store import charts, model_bundles, parked, record, results
from gateway.store.database import Database
from gateway.store.queue import MAX_ATTEMPTS
from gateway.store.schema import patients
from gateway.store.status import status
from ml.clinical.exams import Eye
from tests.support.charts import facts
from tests.support.facts import A, B, C, arrival, at, report, review
from tests.support.orus import PERSON, fields
from workers.assess import Assessor


def drain(db):
    assessor = Assessor(db)
    while assessor.run():
        pass


def send(db, *said):
    record.commit(db, [arrival(fact) for fact in said])
    drain(db)


def series(patient, exams):
    return [ExamReport(patient=patient, key=f"{e.eye}{e.day}", exam=e, person=PERSON) for e in exams]


def result(db, patient, eye=Eye.OD):
    version = results.current(db, [eye_id(patient.id, eye)]).get(eye_id(patient.id, eye))
    return version and version.result


def test_an_eye_that_fails_is_parked_and_fails_neither_its_batch_nor_its_fellow(db):
    send(db, report("fine"))
    # No reader would let three points through as a 24-2.
    send(
        db,
        report("poison", hour=11, md=-9, sensitivity=(1.0, 2.0, 3.0)),
        report(eye=Eye.OS),
        report(patient=B),
    )
    assert result(db, A, Eye.OS) and result(db, B)
    for _ in range(MAX_ATTEMPTS - 1):
        with db.write() as connection:
            connection.execute(patients.update().values(not_before=0))
        drain(db)
    (item,) = parked.listing(db, parked.Work.EYE)
    assert (item.about, item.cause[:4]) == (A.number, "OD: ")

    assert parked.dismiss(db, parked.Work.EYE) == 1
    assert (result(db, A).withdrawn, result(db, A, Eye.OS).withdrawn, status(db).pending) == (True, False, 0)


def test_undoing_a_merge_restores_both_patients_results(db):
    exams = fields()
    send(db, *series(A, exams[:2]), *series(B, exams[2:]))
    before = result(db, A), result(db, B)
    send(db, Merge(patient=A, into=B, at=at(1)))
    assert (result(db, A).withdrawn, len(result(db, B).basis)) == (True, 6)
    record.decide(db, Unmerge(patient=A, into=B, at=at(2), by="admin"))
    drain(db)
    assert (result(db, A), result(db, B)) == before


def test_every_number_in_a_chain_of_merges_leads_to_the_survivor(db):
    def stored():
        with db.read() as connection:
            return {row.id: row.merged_into for row in connection.execute(patients.select())}

    send(db, report(), Merge(patient=A, into=B, at=at(1)))
    send(db, Merge(patient=B, into=C, at=at(2)))
    assert stored() == {A.id: C.id, B.id: C.id, C.id: None}
    record.decide(db, Unmerge(patient=B, into=C, at=at(3), by="admin"))
    drain(db)
    assert stored() == {A.id: B.id, B.id: None, C.id: None}


def test_an_exclusion_reassesses_the_eye(db):
    send(db, *series(A, fields()))
    newest = charts.load(db, [A.id])[A.id].exams[-1].exam
    record.decide(db, Exclusion(patient=A, at=at(1), by="clinician", exam=newest.id, note="asleep"))
    drain(db)
    assert [test.exam for test in result(db, A).assessment.left_out] == [newest.id]


def test_a_review_closes_the_task_and_further_loss_opens_it_again(db):
    exams = fields(14, db_per_year=-2)
    send(db, *series(A, exams[:11]))
    assert result(db, A).task is TaskState.OPEN
    record.decide(db, review(result(db, A)))
    drain(db)
    assert result(db, A).task is TaskState.REVIEWED
    send(db, *series(A, exams[11:]))
    assert result(db, A).task is TaskState.OPEN
    send(db, Demographics(patient=A, at=at(2), person=Person(deceased=True)))
    assert result(db, A).task is TaskState.CANCELLED


def test_an_eye_last_tested_years_ago_opens_no_task(db):
    old = [
        msgspec.structs.replace(e, day=date(2005 + n, 1, 5)) for n, e in enumerate(fields(10, db_per_year=-2))
    ]
    send(db, *series(A, old))
    assert findings(result(db, A).assessment)
    assert result(db, A).task is None


def test_a_corrupt_bundle_is_refused_and_the_old_one_keeps_serving(db):
    assessor = Assessor(db)
    serving = assessor.bundle.version
    model_bundles.add(db, "broken", {"manifest.json": b"{"})
    model_bundles.activate(db, "broken")
    record.commit(db, [arrival(report())])
    assessor.run()
    assert result(db, A).assessment.bundle == serving


@pytest.fixture(scope="module")
def new_database():
    with tempfile.TemporaryDirectory() as folder:
        yield lambda: Database.open(Settings(data_dir=tempfile.mkdtemp(dir=folder)))


@settings(max_examples=40)
@given(st.lists(facts, min_size=2, max_size=9), st.data())
def test_assessing_after_each_arrival_ends_where_the_whole_chart_does(new_database, said, data):
    db = new_database()
    assessor = Assessor(db)
    for fact in data.draw(st.permutations(said + said[:2])):
        record.commit(db, [arrival(fact)])
        while assessor.run():
            pass
    whole = fold(said)
    for patient in A, B, C:
        for eye in Eye:
            exams = whole[patient].exams if patient in whole else []
            found = result(db, patient, eye)
            standing = found.basis if found and not found.withdrawn else []
            assert standing == [entry.observation_id for entry in exams if entry.exam.eye is eye]
    db.close()
