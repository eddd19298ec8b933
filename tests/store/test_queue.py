from gateway.record.identity import PatientId
from gateway.store import parked, record, results
from gateway.store.queue import MAX_ATTEMPTS, PATIENTS
from gateway.store.status import status
from tests.support.facts import A, B, arrival, report


def finish(db, lease):
    results.save(db, lease, {}, {}, {}, [])


def test_a_leased_patient_goes_to_no_other_worker(db):
    record.commit(db, [arrival(report())])
    assert list(PATIENTS.claim(db, 9).rows) == [A.id]
    assert not PATIENTS.claim(db, 9).rows


def test_an_exam_that_arrives_during_an_assessment_causes_another(db):
    record.commit(db, [arrival(report())])
    lease = PATIENTS.claim(db, 9)
    record.commit(db, [arrival(report("later"))])
    finish(db, lease)
    finish(db, again := PATIENTS.claim(db, 9))
    assert (list(again.rows), status(db).pending) == ([A.id], 0)


def test_a_worker_that_lost_its_lease_cannot_finish(db):
    record.commit(db, [arrival(report())])
    lost = PATIENTS.claim(db, 9, seconds=0)
    taken = PATIENTS.claim(db, 9)
    finish(db, lost)
    assert status(db).pending == 1
    finish(db, taken)
    assert status(db).pending == 0


def test_live_work_overtakes_a_backlog_and_lifts_its_own_patient_out_of_it(db):
    people = [PatientId("IMPORT", str(number)) for number in range(20)]
    record.commit(db, [arrival(report(patient=person)) for person in people], backlog=True)
    record.commit(db, [arrival(report()), arrival(report("today", patient=people[13]))])
    record.commit(db, [arrival(report("old"))], backlog=True)
    assert set(PATIENTS.claim(db, 9).rows) == {A.id, people[13].id}


def test_a_patient_who_kills_workers_is_parked_and_the_rest_go_on(db):
    record.commit(db, [arrival(report()), arrival(report(patient=B))])
    for _ in range(2 * MAX_ATTEMPTS):
        lease = PATIENTS.claim(db, 9, seconds=0)
        if A.id not in lease.rows:
            finish(db, lease)
    assert (status(db).pending, status(db).parked_eyes) == (1, 1)
    (item,) = parked.listing(db, parked.Work.EYE)
    assert (item.about, "stopped" in item.cause) == (A.number, True)
    assert parked.retry(db, parked.Work.EYE, [item.id]) == 1
    assert list(PATIENTS.claim(db, 9).rows) == [A.id]
