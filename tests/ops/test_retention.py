from datetime import UTC, datetime, timedelta

from gateway.record.messages import Problem
from gateway.settings import Settings
from gateway.store import audit, record, retention
from gateway.store.messages import bodies, stored_facts
from gateway.store.schema import messages, outbox
from tests.ops.records import assess, meaning
from tests.support.facts import A, B, C, arrival, report


def store(db, days_ago, *arrivals):
    ids = [receipt.message_id for receipt in record.commit(db, arrivals)]
    with db.write() as connection:
        received = datetime.now(UTC) - timedelta(days_ago)
        connection.execute(messages.update().where(messages.c.id.in_(ids)).values(received=received))
    return ids


def deliver(db, patient):
    with db.write() as connection:
        connection.execute(
            outbox.update().where(outbox.c.eye_id.startswith(patient.id)).values(delivered=outbox.c.revision)
        )


def sweep(db, days=30):
    return sum(iter(lambda: retention.expire(db, Settings(retention_days=days)), 0))


def test_only_old_and_finished_messages_expire_and_every_history_stays(db):
    finished, skipped, held, undelivered = store(
        db,
        31,
        arrival(report("1", patient=A)),
        arrival(),
        arrival(report("2", -3.0, A, hour=14), problems=[Problem("", "unreadable")]),
        arrival(report("3", patient=B)),
    )
    [recent] = store(db, 29, arrival(report("4", -4.0, A, hour=16)))
    assess(db)
    deliver(db, A)
    [unassessed] = store(db, 31, arrival(report("5", patient=C)))
    before, every = meaning(db), [finished, skipped, held, undelivered, recent, unassessed]
    assert sweep(db) == 2
    assert set(bodies(db, every)) == {held, undelivered, recent, unassessed}
    assert meaning(db) == before
    deliver(db, B)
    assert sweep(db) == 1


def test_nothing_expires_unless_a_period_is_set(sqlite):
    ids = store(sqlite, 9000, arrival())
    assert (sweep(sqlite, None), list(bodies(sqlite, ids))) == (0, ids)


def test_a_sweep_of_many_batches_is_one_audit_entry(sqlite):
    store(sqlite, 31, *(arrival() for _ in range(450)))
    assert (sweep(sqlite), sweep(sqlite)) == (450, 0)
    assert [entry.detail for entry in audit.search(sqlite, audit.Filter())] == ["450 bodies over 30 days old"]


def test_a_skipped_message_that_expired_is_read_when_it_comes_again(db):
    store(db, 31, arrival(body=b"under a code that had no mapping"))
    sweep(db)
    [again] = store(db, 0, arrival(report(), body=b"under a code that had no mapping"))
    assert stored_facts(db, [again])


def test_unfinished_work_does_not_hold_up_the_messages_behind_it(sqlite):
    store(sqlite, 31, *(arrival(report()) for _ in range(250)), arrival())
    assert sweep(sqlite) == 1
