"""Writing to the record: a message, its facts and "this patient changed" go in one commit."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
import sqlalchemy as sa

from gateway.facts import Decision, Fact, Merge, Report, Status, Unmerge
from gateway.identity import PatientId
from gateway.messages import Arrival, Reading, Receipt, State
from gateway.store import bulk, queue, resources
from gateway.store.database import Database
from gateway.store.schema import facts, messages, patients
from gateway.versions import about
from ml.clinical.exams import Eye

CORRECTION = "correction"
EYE_BITS = {Eye.OD: 1, Eye.OS: 2, None: 0}
_REPORTS_LOCK = 2576
_INSERT_FACT = facts.insert()
# JSON, since MessagePack would turn each time into UTC and lose the sender's offset.
encode_fact = msgspec.json.Encoder().encode
decode_fact = msgspec.json.Decoder(Fact).decode


def commit(
    db: Database,
    arrivals: Sequence[Arrival],
    backlog: bool = False,
    written: Callable[[], None] = lambda: None,
) -> list[Receipt]:
    """Store the arrivals durably, all or none. A body that is already stored is not stored again.

    `written` is called when nothing is left but to wait for the disk.
    """
    now = datetime.now(UTC)
    digests = [sha256(arrival.body).digest()[:16] for arrival in arrivals]
    unique = dict(zip(reversed(digests), reversed(arrivals), strict=True))
    # Sorted, so that two gateways that get the same messages cannot deadlock.
    order = list(dict.fromkeys(digests)) if db.is_sqlite else sorted(unique)
    rows = [
        {"digest": digest, "received": now, "format": arrival.format.value, "origin": text(arrival.origin)}
        | outcome(arrival.reading)
        | {"reply": arrival.reply, "body": arrival.body}
        for digest in order
        for arrival in (unique[digest],)
    ]
    if not rows:
        return []
    with db.write() as connection:
        ids: dict[bytes, int] = dict(bulk.insert(connection, _insert_message(db), rows))
        fresh = set(ids)
        readings = {ids[digest]: unique[digest].reading for digest in order if digest in fresh}
        reread: dict[int, Reading] = {}
        if len(ids) < len(unique):
            known = sa.select(
                *messages.c["id", "digest", "state"], messages.c.body.is_not(None).label("kept")
            )
            for row in connection.execute(known.where(messages.c.digest.in_(unique.keys() - fresh))):
                ids[row.digest] = row.id
                reading = unique[row.digest].reading
                # A resend after a mapping was fixed is about to be ACKed as read, so it must be.
                if row.kept and reading.state is State.READ and row.state != State.READ:
                    reread[row.id] = reading
        stale = _forget(connection, reread)
        _add_facts(
            db, connection, {number: r.facts for number, r in (readings | reread).items()}, backlog, stale
        )
        if linked := [(ids[digest], one) for digest, one in unique.items() if one.kept or one.awaits]:
            awaits = {number: one.awaits for number, one in linked if one.awaits}
            resources.write(db, connection, [row for _, one in linked for row in one.kept], awaits)
        written()
    receipts = []
    for digest in digests:
        receipts.append(Receipt(ids[digest], digest not in fresh))
        fresh.discard(digest)
    return receipts


def replace(db: Database, readings: Mapping[int, Reading], backlog: bool = True) -> None:
    """Put new readings of stored messages in place of their old ones. No other message's facts change."""
    with db.write() as connection:
        # An erasure may have come between the reading and now.
        kept = sa.select(messages.c.id).where(messages.c.id.in_(readings), messages.c.body.is_not(None))
        readings = {
            n: readings[n] for n in connection.scalars(kept.order_by(messages.c.id).with_for_update())
        }
        stale = _forget(connection, readings)
        _add_facts(
            db, connection, {number: reading.facts for number, reading in readings.items()}, backlog, stale
        )


def decide(db: Database, decision: Decision) -> None:
    with db.write() as connection:
        _add_facts(db, connection, {None: [decision]}, False, [])


def touch(connection: sa.Connection, patient_ids: Collection[str], backlog: bool = False) -> None:
    """Mark patients as needing assessment."""
    if patient_ids:
        chosen = sa.select(patients.c.id).where(patients.c.id.in_(list(patient_ids)))
        connection.execute(chosen.order_by(patients.c.id).with_for_update())
        raised = queue.raised(patients, patients.c.assessed, time.time(), int(backlog))
        connection.execute(patients.update().where(patients.c.id.in_(list(patient_ids))).values(raised))


def text(value: str, most: int = 200) -> str:
    """Fit for a text column: PostgreSQL takes no NUL, and limits the size of index entries."""
    return value[:most].replace("\0", "\ufffd")


def outcome(reading: Reading) -> dict[str, str]:
    return {
        "sender": text(reading.sender),
        "control_id": text(reading.control_id),
        "type": text(reading.type),
        "state": reading.state.value,
        "cause": text("\n".join(map(str, reading.problems)) or reading.skipped, 10_000),
    }


def _forget(connection: sa.Connection, readings: Mapping[int, Reading]) -> list[Fact]:
    """Record the messages' new outcome, and remove and return their old facts."""
    if not readings:
        return []
    outcomes = [{"number": number} | outcome(reading) for number, reading in sorted(readings.items())]
    connection.execute(messages.update().where(messages.c.id == sa.bindparam("number")), outcomes)
    removed = facts.delete().where(facts.c.message_id.in_(readings)).returning(facts.c.fact)
    return [decode_fact(fact) for fact in connection.scalars(removed)]


def _concerns(fact: Fact | Decision) -> tuple[PatientId, ...]:
    # A merge is filed under both numbers, so that either one's facts lead to the other.
    return (fact.patient, fact.into) if isinstance(fact, Merge | Unmerge) else (fact.patient,)


def _add_facts(
    db: Database,
    connection: sa.Connection,
    by_message: Mapping[Any, Iterable[Fact | Decision]],
    backlog: bool,
    removed: list[Fact],
) -> None:
    now = time.time()
    changed: dict[str, dict[str, Any]] = {}

    def change(patient: PatientId, message_id: int | None) -> dict[str, Any]:
        patient_id = patient.id
        if patient_id not in changed:
            changed[patient_id] = {
                "id": patient_id,
                "authority": text(patient.authority),
                "number": text(patient.number),
                "eyes": 0,
                "revision": 1,
                "backlog": int(backlog),
                "changed": now,
                "message_id": message_id,
            }
        return changed[patient_id]

    rows = []
    for message_id, said in by_message.items():
        for fact in said:
            kind, key, day, eye = str(fact.__struct_config__.tag), None, None, None
            if isinstance(fact, Report):
                kind = CORRECTION if fact.status is Status.CORRECTED else kind
                key, day, eye = text(fact.key), about(fact).day, about(fact).eye
            for patient in _concerns(fact):
                row = change(patient, message_id)
                row["eyes"] |= EYE_BITS[eye]
                rows.append(
                    {"patient_id": row["id"], "message_id": message_id, "kind": kind}
                    | {"key": key, "day": day, "fact": encode_fact(fact)}
                )
    for fact in removed:
        for patient in _concerns(fact):
            change(patient, None)

    # A correction may move an exam away from the patient that it was first filed under.
    corrected = {row["key"] for row in rows if row["kind"] == CORRECTION}
    corrected |= {text(f.key) for f in removed if isinstance(f, Report) and f.status is Status.CORRECTED}
    if not db.is_sqlite:
        # A correction waits for other gateways' commits, which may hold its original.
        connection.exec_driver_sql(
            f"SELECT pg_advisory_xact_lock{'' if corrected else '_shared'}({_REPORTS_LOCK})"
        )
    if corrected:
        for stored in connection.scalars(sa.select(facts.c.fact).where(facts.c.key.in_(corrected))):
            change(decode_fact(stored).patient, None)

    bulk.insert(connection, _INSERT_FACT, rows)
    bulk.insert(connection, _upsert_patient(db), [changed[patient_id] for patient_id in sorted(changed)])


@cache
def _insert_message(db: Database) -> sa.Insert:
    insert = db.insert(messages).on_conflict_do_nothing(index_elements=["digest"])
    return insert.returning(messages.c.digest, messages.c.id)


@cache
def _upsert_patient(db: Database) -> sa.Insert:
    insert = db.insert(patients)
    new = insert.excluded
    columns = queue.raised(patients, patients.c.assessed, new.changed, new.backlog)
    columns |= {"eyes": patients.c.eyes.bitwise_or(new.eyes), "message_id": new.message_id}
    return insert.on_conflict_do_update(index_elements=["id"], set_=columns)
