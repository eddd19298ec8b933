"""Writing to the record.

- A message, its facts and "this patient changed" go in one commit.
- A body is stored once, by its digest. A resend gets the first message's id.
- Whenever facts are added or removed, each patient that they name is queued for assessment. So is the
  patient of any report that a correction among them may replace.
- Rows are written in the order of their keys, so that two gateways cannot deadlock.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import sqlalchemy as sa

from gateway.record.facts import Decision
from gateway.record.messages import Arrival, Reading, Receipt, State
from gateway.store import bulk, message_rows, queue, resources
from gateway.store.database import Database
from gateway.store.message_rows import CORRECTION, FactRow, MessageRows, decode_fact, fact_rows
from gateway.store.schema import facts, messages, patients

_REPORTS_LOCK = 2576
_LARGE_BYTES = 1_000_000
_INSERT_FACT = facts.insert()


def commit(db: Database, arrivals: Sequence[Arrival], backlog: bool = False) -> list[Receipt]:
    """Store the arrivals durably, all or none. A body that is already stored is not stored again."""
    return commit_rows(db, [message_rows.rows_of(arrival) for arrival in arrivals], backlog)


def commit_rows(db: Database, group: Sequence[MessageRows], backlog: bool = False) -> list[Receipt]:
    if not group:
        return []
    unique: dict[bytes, MessageRows] = {}
    for one in group:
        unique.setdefault(one.digest, one)
    now = datetime.now(UTC)
    # Sorted, so that two gateways that get the same messages cannot deadlock.
    order = unique if db.is_sqlite else sorted(unique)
    rows = [{"digest": key, "received": now, **unique[key].reading, **unique[key].message} for key in order]
    large = {}
    for new in rows:
        if len(new["body"]) > _LARGE_BYTES:
            large[new["digest"]], new["body"] = new["body"], b""
    with db.write() as connection:
        ids: dict[bytes, int] = dict(bulk.insert(connection, _insert_message(db), rows))
        fresh = set(ids)
        for digest in large.keys() & fresh:
            db.write_large(connection, messages.c.body, ids[digest], large[digest])
        added = {ids[digest]: unique[digest].facts for digest in order if digest in fresh}
        reread: dict[int, dict[str, str]] = {}
        if len(ids) < len(unique):
            kept = messages.c.body.is_not(None).label("kept")
            known = sa.select(*messages.c["id", "digest", "state"], kept)
            for row in connection.execute(known.where(messages.c.digest.in_(unique.keys() - fresh))):
                ids[row.digest], one = row.id, unique[row.digest]
                # A held message that is resent under a fixed mapping gets an AA, so its facts must be stored.
                if row.kept and one.reading["state"] == State.READ and row.state != State.READ:
                    reread[row.id], added[row.id] = one.reading, one.facts
        _add_facts(db, connection, added, backlog, _drop_facts(connection, reread))
        if linked := [(ids[digest], one) for digest, one in unique.items() if one.kept or one.awaits]:
            awaits = {number: one.awaits for number, one in linked if one.awaits}
            resources.write(db, connection, [row for _, one in linked for row in one.kept], awaits)
    receipts = []
    for one in group:
        receipts.append(Receipt(ids[one.digest], one.digest not in fresh))
        fresh.discard(one.digest)
    return receipts


def replace(db: Database, readings: Mapping[int, Reading], backlog: bool = True) -> None:
    """Put new readings of stored messages in place of their old ones. No other message's facts change."""
    with db.write() as connection:
        # An erasure may have come between the reading and now.
        kept = sa.select(messages.c.id).where(messages.c.id.in_(readings), messages.c.body.is_not(None))
        numbers = connection.scalars(kept.order_by(messages.c.id).with_for_update()).all()
        stale = _drop_facts(connection, {n: message_rows.reading_columns(readings[n]) for n in numbers})
        _add_facts(db, connection, {n: fact_rows(readings[n].facts) for n in numbers}, backlog, stale)


def decide(db: Database, decision: Decision) -> None:
    with db.write() as connection:
        _add_facts(db, connection, {None: fact_rows([decision])}, False, [])


def touch(connection: sa.Connection, patient_ids: Collection[str], backlog: bool = False) -> None:
    """Mark patients as needing assessment."""
    if patient_ids:
        chosen = sa.select(patients.c.id).where(patients.c.id.in_(list(patient_ids)))
        connection.execute(chosen.order_by(patients.c.id).with_for_update())
        raised = queue.raised(patients, patients.c.assessed, time.time(), int(backlog))
        connection.execute(patients.update().where(patients.c.id.in_(list(patient_ids))).values(raised))


def _drop_facts(connection: sa.Connection, readings: Mapping[int, dict[str, str]]) -> list[FactRow]:
    """Record how the messages now read, and remove and return their old facts."""
    if not readings:
        return []
    rows = [{"number": number} | readings[number] for number in sorted(readings)]
    connection.execute(messages.update().where(messages.c.id == sa.bindparam("number")), rows)
    removed = facts.delete().where(facts.c.message_id.in_(readings)).returning(facts.c.fact)
    return fact_rows(map(decode_fact, connection.scalars(removed)))


def _add_facts(
    db: Database,
    connection: sa.Connection,
    by_message: Mapping[Any, list[FactRow]],
    backlog: bool,
    removed: list[FactRow],
) -> None:
    rows: list[Any] = [{**row, "message_id": n} for n, said in by_message.items() for row in said]
    # A correction may move an exam away from the patient that it was first filed under.
    corrected = {row["key"] for row in rows + removed if row["kind"] == CORRECTION}
    if not db.is_sqlite:
        # A correction waits for other gateways' commits, which may hold its original.
        lock = f"SELECT pg_advisory_xact_lock{'' if corrected else '_shared'}({_REPORTS_LOCK})"
        connection.connection.cursor().execute(lock)
    if corrected:
        originals = connection.scalars(sa.select(facts.c.fact).where(facts.c.key.in_(corrected)))
        removed = removed + fact_rows(map(decode_fact, originals))

    now = time.time()
    changed: dict[str, dict[str, Any]] = {}
    for row in rows + removed:
        if (patient := row["patient_id"]) in changed:
            changed[patient]["eyes"] |= row["eyes"]
        else:
            changed[patient] = {
                "id": patient,
                "authority": row["authority"],
                "number": row["number"],
                "eyes": row["eyes"],
                "revision": 1,
                "backlog": int(backlog),
                "changed": now,
                "message_id": row.get("message_id"),
            }
    bulk.insert(connection, _INSERT_FACT, rows)
    bulk.insert(connection, _upsert_patient(db), [changed[patient] for patient in sorted(changed)])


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
