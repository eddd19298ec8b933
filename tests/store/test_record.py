import random
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import sqlalchemy as sa

from gateway.record.facts import ExamReport, Unread
from gateway.record.identity import PatientId
from gateway.record.messages import Problem, Reading, State
from gateway.store import charts, messages, parked, record, schema
from gateway.store.messages import Selection
from gateway.store.status import status
from ml.clinical.exams import Exam, Eye
from tests.support.facts import A, B, arrival, report


def mds(db, patient=A):
    return [e.exam.values["md"] for e in charts.load(db, [patient.id])[patient.id].exams]


def held(body=b"unreadable"):
    return arrival(Unread(patient=A, key="K"), body=body, problems=[Problem("OBX^1^5", "no eye")])


def test_a_resend_is_stored_once_and_queues_nothing_more(db):
    message = arrival(report())
    first, again = record.commit(db, [message, message])
    (later,) = record.commit(db, [message])
    assert [r.duplicate for r in (first, again, later)] == [False, True, True]
    assert {r.message_id for r in (first, again, later)} == {first.message_id}
    assert messages.extent(db, Selection())[0] == 1


def test_large_bodies_are_stored_whole_beside_small_ones(db):
    bodies = [random.Random(size).randbytes(size) for size in (3_000_000, 100, 2_000_000)]
    arrivals = [arrival(report(), body=body) for body in bodies]
    receipts = record.commit(db, [*arrivals, arrivals[0]]) + record.commit(db, arrivals)
    assert [receipt.duplicate for receipt in receipts] == [False] * 3 + [True] * 4
    with db.read() as connection:
        stored = dict(connection.execute(sa.select(*schema.messages.c["id", "body"])).all())
    assert [stored[receipt.message_id] for receipt in receipts[:3]] == bodies


def test_a_time_keeps_the_offset_that_it_was_sent_with(db):
    late = datetime.fromisoformat("2024-03-01T23:30:00-06:00")
    exam = Exam(Eye.OD, late.date(), late, {"iop": 21.0})
    record.commit(db, [arrival(ExamReport(patient=A, key="K", exam=exam))])
    (entry,) = charts.load(db, [A.id])[A.id].exams
    assert entry.exam.time.isoformat() == "2024-03-01T23:30:00-06:00"


def test_pending_counts_eyes(db):
    record.commit(db, [arrival(report()), arrival(report(eye=Eye.OS)), arrival(report(patient=B))])
    assert status(db).pending == 3


def test_a_held_message_that_is_resent_and_now_readable_is_taken(db):
    record.commit(db, [held()])
    assert status(db).held == 1
    record.commit(db, [arrival(report(), body=b"unreadable")])
    assert (status(db).held, mds(db)) == (0, [-2])
    assert not charts.load(db, [A.id])[A.id].incomplete


def test_a_new_reading_replaces_only_its_own_messages_facts(db):
    first, _ = record.commit(db, [arrival(report("1", -1)), arrival(report("2", -5, hour=11))])
    record.replace(db, {first.message_id: Reading(facts=[report("1", -1, patient=B)])})
    assert (mds(db, A), mds(db, B)) == ([-5], [-1])


def test_dismissing_a_message_keeps_its_body_and_lifts_the_incomplete_mark(db):
    receipt, _ = record.commit(db, [held(), arrival(report("other"))])
    assert [item.cause for item in parked.listing(db, parked.Work.MESSAGE)] == ["OBX^1^5: no eye"]
    assert parked.dismiss(db, parked.Work.MESSAGE, [str(receipt.message_id)]) == 1
    assert not charts.load(db, [A.id])[A.id].incomplete
    assert [m.id for m in messages.find(db, Selection(state=State.DISMISSED), 9)] == [receipt.message_id]
    assert messages.bodies(db, [receipt.message_id]) == {receipt.message_id: b"unreadable"}


def test_text_that_a_database_cannot_hold_does_not_lose_the_message(db):
    odd = PatientId("H\0", "9" * 10_000)
    record.commit(db, [arrival(report("\0" + "k" * 10_000, patient=odd))])
    assert mds(db, odd) == [-2]


def test_two_gateways_given_the_same_messages_in_opposite_orders_do_not_deadlock(db):
    people = [PatientId("HOSPITAL", str(number)) for number in range(40)]
    rounds = [[arrival(report(str(n), -n, person, hour=n + 1)) for person in people] for n in range(10)]
    with ThreadPoolExecutor(2) as gateways:
        list(gateways.map(lambda way: [record.commit(db, group[::way]) for group in rounds], (1, -1)))
    assert messages.extent(db, Selection())[0] == 400
    assert len(mds(db, people[7])) == 10
