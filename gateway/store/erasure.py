"""Erasing one patient. With the bodies of their messages gone, no replay can bring them back."""

import time
from collections.abc import Collection, Iterable

import sqlalchemy as sa
from msgspec import Struct

from gateway.formats.registry import PatientSearch
from gateway.record.corrections import moves
from gateway.record.facts import ExamReport, Merge, Status, Unmerge
from gateway.record.identity import Authorities, PatientId
from gateway.record.messages import Format, State
from gateway.store import audit, charts, message_rows, record, schema
from gateway.store.database import Database
from gateway.store.schema import eyes, facts, fhir_resources, messages, outbox, patients, results
from ml.errors import IsopterError

_kept = fhir_resources.c
_ERASED = "Erased."
_STILL_HELD = (
    "Erased with another patient. Ask the sender for a new message with the results that were not read."
)


class Erasure(Struct):
    """What erasing a patient removes."""

    patients: list[PatientId]  # the surviving identifier, then those merged into it
    messages: set[int]
    shared: set[int]  # those that are about other patients too, whose exams stay
    unfiled: set[str]  # FHIR resources that name them, but could not be read
    eyes: list[str]
    delivered: bool  # whether any result has been sent to another system


def identify(db: Database, names: Authorities, number: str, authority: str | None) -> PatientId:
    if authority:
        return names.identify(authority, number)
    found = sorted(db.values(sa.select(patients.c.authority).where(patients.c.number == number)))
    if len(found) > 1:
        raise IsopterError(f"{len(found)} patients have that number. Give --authority: {', '.join(found)}.")
    return PatientId(found[0], number) if found else names.identify(None, number)


def plan(db: Database, names: Authorities, patient: PatientId) -> Erasure:
    """Searches every stored body, so it takes about as long as reading the database."""
    linked = charts.load(db, [patient.id])
    chart = linked.get(patient.id)
    chart = linked[chart.merged_into.id] if chart and chart.merged_into else chart
    everyone = [chart.patient, *chart.aliases] if chart else [patient]
    ids = [one.id for one in everyone]
    addresses = sa.select(_kept.reference).where(_kept.reference.contains("Patient/"))
    references = set(db.values(addresses.where(_kept.patient_id.in_(ids))))
    search = PatientSearch(everyone, references, charts.authorities(db), names)
    with db.read() as connection:
        theirs = facts.c.patient_id.in_(ids) | facts.c.id.in_(_filed_elsewhere(connection, ids))
        chosen, unfiled = _naming(db, connection, search)
        chosen |= _messages_of(connection, theirs)
        eye_ids = sorted(connection.scalars(sa.select(eyes.c.id).where(eyes.c.patient_id.in_(ids))))
        sent = sa.exists().where(
            outbox.c.eye_id.in_(eye_ids), (outbox.c.delivered > 0) | (outbox.c.attempts > 0)
        )
        shared = _messages_of(connection, facts.c.message_id.in_(chosen) & ~theirs)
        delivered = bool(connection.scalar(sa.select(sent)))
    return Erasure(
        everyone, messages=chosen, shared=shared, unfiled=unfiled, eyes=eye_ids, delivered=delivered
    )


def erase(db: Database, erasure: Erasure, actor: str) -> bool:
    """False if a long read, such as a backup, keeps SQLite from overwriting the old pages just yet."""
    ids = [one.id for one in erasure.patients]
    with db.write() as connection:
        # Messages, then patients, as a replay locks them. A worker with a lease on a patient will find the
        # row gone, and store nothing. One that got here first has committed before this gets the lock.
        strays = _filed_elsewhere(connection, ids)
        others = set(strays.values())
        for table, keys in (messages, erasure.messages), (patients, {*ids, *others}):
            connection.execute(
                sa.select(table.c.id).where(table.c.id.in_(keys)).order_by(table.c.id).with_for_update()
            )
        connection.execute(patients.delete().where(patients.c.id.in_(ids)))
        removed = facts.delete().where(facts.c.patient_id.in_(ids) | facts.c.id.in_(strays))
        # More may have arrived since the plan was made.
        sources = connection.scalars(removed.returning(facts.c.message_id))
        chosen = erasure.messages.union(filter(None, sources))
        _blank(connection, chosen)
        their_eyes = eyes.delete().where(eyes.c.patient_id.in_(ids))
        eye_ids = connection.scalars(their_eyes.returning(eyes.c.id)).all()
        for table in results, outbox:
            connection.execute(table.delete().where(table.c.eye_id.in_(eye_ids)))
        kept = _kept.patient_id.in_(ids) | _kept.reference.in_(erasure.unfiled)
        connection.execute(fhir_resources.delete().where(kept))
        connection.execute(schema.fhir_awaited.delete().where(schema.fhir_awaited.c.message_id.in_(chosen)))
        _forget_past_results(db, connection, others, ids)
        record.touch(connection, others)
        entry = audit.row(actor, "erase", ids, f"messages {len(chosen)}, eyes {len(eye_ids)}")
        connection.execute(schema.audit.insert(), entry)
    return not db.is_sqlite or _overwrite_old_pages(db)


def _overwrite_old_pages(db: Database) -> bool:
    with db.read() as connection:
        # ACKs wait while a checkpoint does, so each try is short. The connection is not used again.
        connection.detach()
        connection.exec_driver_sql("PRAGMA busy_timeout = 200")
        for _ in range(10):
            if not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar():
                return True
            time.sleep(0.2)
    return False


def _messages_of(connection: sa.Connection, which: sa.ColumnElement[bool]) -> set[int]:
    return {number for number in connection.scalars(sa.select(facts.c.message_id).where(which)) if number}


def _filed_elsewhere(connection: sa.Connection, ids: Collection[str]) -> dict[int, str]:
    """Facts about them under other patients, as fact id -> patient id.

    These are merges that were undone, and exams first sent under the wrong patient, which would go back
    to that patient once the correction was erased.
    """
    stored = connection.scalars(sa.select(facts.c.fact).where(facts.c.patient_id.in_(ids)))
    own = list(map(message_rows.decode_fact, stored))
    links = [fact for fact in own if isinstance(fact, Merge | Unmerge)]
    corrections = [fact for fact in own if isinstance(fact, ExamReport) and fact.status is Status.CORRECTED]
    near = sa.or_(
        facts.c.patient_id.in_({p.id for link in links for p in (link.patient, link.into)}),
        facts.c.key.in_({message_rows.text(correction.key) for correction in corrections}),
    )
    found = {}
    for row in connection.execute(sa.select(facts).where(near, facts.c.patient_id.not_in(ids))):
        fact = message_rows.decode_fact(row.fact)
        if fact in links or (
            isinstance(fact, ExamReport) and any(c.key == fact.key and moves(c, fact) for c in corrections)
        ):
            found[row.id] = row.patient_id
    return found


def _naming(db: Database, connection: sa.Connection, search: PatientSearch) -> tuple[set[int], set[str]]:
    """The messages, and the FHIR resources filed under no one, that name them."""
    # Where a reader found the number, it has already told these patients from their namesakes.
    namesakes = sa.select(patients.c.id).where(patients.c.number.in_([one.number for one in search.patients]))
    read = _messages_of(connection, facts.c.patient_id.in_(namesakes))
    needles = search.needles()
    query = sa.select(*messages.c["id", "format", "body"]).where(_holds(db, messages.c.body, needles))
    rows = connection.execute(query, execution_options={"yield_per": 50})
    named = {row.id for row in rows if row.id not in read and search.found(Format(row.format), row.body)}
    unfiled = _kept.patient_id.is_(None), _holds(db, _kept.content, needles)
    kept = connection.execute(sa.select(_kept.reference, _kept.content).where(*unfiled))
    return named, {reference for reference, content in kept if search.found(Format.FHIR, content)}


def _holds(db: Database, column: sa.ColumnElement[bytes], needles: Iterable[bytes]) -> sa.ColumnElement[bool]:
    position = sa.func.instr if db.is_sqlite else sa.func.pg_catalog.position
    return sa.or_(*(position(column, sa.literal(needle, sa.LargeBinary)) > 0 for needle in needles))


def _blank(connection: sa.Connection, chosen: set[int]) -> None:
    """The digest stays, so that the same bytes sent or imported again are a duplicate, and are not stored."""
    c = messages.c
    held = c.state == State.HELD.value
    needed = held & sa.exists().where(facts.c.message_id == c.id)
    blank = {"body": None, "reply": None, "origin": "", "control_id": ""}
    state = sa.case((held & ~needed, State.DISMISSED.value), else_=c.state)
    cause = sa.case((needed, _STILL_HELD), else_=_ERASED)
    connection.execute(messages.update().where(c.id.in_(chosen)).values(**blank, state=state, cause=cause))


def _forget_past_results(db: Database, connection: sa.Connection, others: set[str], ids: list[str]) -> None:
    """Another patient's superseded results may rest on exams that a wrong merge lent them."""
    past = sa.exists().where(
        eyes.c.id == results.c.eye_id, eyes.c.patient_id.in_(others), eyes.c.version > results.c.version
    )
    of_others = results.c.eye_id.in_(sa.select(eyes.c.id).where(eyes.c.patient_id.in_(others)))
    citing = _holds(db, results.c.result, map(str.encode, ids))
    connection.execute(results.delete().where(of_others, past, citing))
