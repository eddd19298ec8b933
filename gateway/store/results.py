"""Storing and reading results. A result, its outbox rows and the end of its lease go in one commit."""

import time
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from hashlib import sha256
from typing import Any

import msgspec
import sqlalchemy as sa

from gateway.record.chart import Chart
from gateway.record.results import Destination, Result, TaskState, Version, urgency, with_former_priorities
from gateway.store import bulk, message_rows, queue, record
from gateway.store.database import Database
from gateway.store.queue import PATIENTS, Lease
from gateway.store.schema import eyes, outbox, patients, results
from gateway.store.worklist import searchable
from ml.results import Model

_encode = msgspec.json.Encoder(order="deterministic").encode
_INSERT_RESULT = results.insert()
_decode = msgspec.json.Decoder(Result).decode
_CURRENT = sa.select(results).join(
    eyes, (eyes.c.id == results.c.eye_id) & (eyes.c.version == results.c.version)
)
_CURRENT_OF = _CURRENT.where(eyes.c.id.in_(sa.bindparam("ids", expanding=True)))


def version_of(row: sa.Row[Any]) -> Version:
    """From a row that has the columns of `results`."""
    result = _decode(row.result)
    if result.assessment.priority is None:
        result = with_former_priorities(result)
    return Version(row.eye_id, row.version, row.created, result)


def current(db: Database, eye_ids: Collection[str]) -> dict[str, Version]:
    with db.read() as connection:
        return {
            row.eye_id: version_of(row) for row in connection.execute(_CURRENT_OF, {"ids": list(eye_ids)})
        }


def history(db: Database, eye_id: str) -> list[Version]:
    """Newest first."""
    query = sa.select(results).where(results.c.eye_id == eye_id).order_by(results.c.version.desc())
    with db.read() as connection:
        return [version_of(row) for row in connection.execute(query)]


def most_pressing(db: Database, most: int) -> list[Version]:
    query = _CURRENT.where(~eyes.c.withdrawn).order_by(eyes.c.urgency.desc(), eyes.c.id)
    with db.read() as connection:
        return [version_of(row) for row in connection.execute(query.limit(most))]


def save(
    db: Database,
    lease: Lease,
    charts: Mapping[str, Chart],
    fresh: Mapping[str, Result],
    failures: Mapping[str, str],
    destinations: Sequence[Destination],
) -> int:
    """Store the fresh results, by eye id, and withdraw those of the lease's other eyes.

    `failures` gives the cause for each eye that could not be assessed. Returns how many results changed.
    """
    with db.read() as connection:
        query = sa.select(*eyes.c["id", "patient_id", "version", "digest", "withdrawn", "task"])
        stored = {row.id: row for row in connection.execute(query.where(eyes.c.patient_id.in_(lease.rows)))}
        relatives = _affected_relatives(connection, lease, charts)
    gone = [name for name, row in stored.items() if not (row.withdrawn or name in fresh or name in failures)]
    withdrawn = {
        name: msgspec.structs.replace(version.result, withdrawn=True, task=None)
        for name, version in (current(db, gone) if gone else {}).items()
    }

    # All the encoding comes before the transaction, which ACKs may be waiting on.
    changes = []
    for name, result in (withdrawn | dict(fresh)).items():
        before = stored.get(name)
        if result.task is None and before is not None and before.task is not None:
            result = msgspec.structs.replace(result, task=TaskState.CANCELLED)
        encoded = _encode(result)
        digest = sha256(encoded).digest()[:16]
        if before is None or before.digest != digest:
            row = {"id": name, "version": before.version + 1 if before else 1, "digest": digest}
            changes.append((row | _searchable(result), encoded))
    causes: dict[str, str] = {}
    for name, cause in sorted(failures.items()):
        patient_id, _, eye = name.rpartition("-")
        causes[patient_id] = (
            f"{causes.get(patient_id, '')}\n{eye.upper()}: {message_rows.text(cause, 1000)}".strip()
        )
    done = {
        patient_id: _details(charts.get(patient_id)) for patient_id in lease.rows if patient_id not in causes
    }

    with db.write() as connection:
        held = PATIENTS.held(connection, lease, relatives)
        changes = [change for change in changes if change[0]["patient_id"] in held]
        if changes:
            _write(db, connection, lease, changes, destinations)
        PATIENTS.finish(connection, lease, {key: columns for key, columns in done.items() if key in held})
        PATIENTS.fail(connection, lease, {key: cause for key, cause in causes.items() if key in held})
        record.touch(connection, relatives, backlog=all(row.backlog for row in lease.rows.values()))
    return len(changes)


def _affected_relatives(connection: sa.Connection, lease: Lease, charts: Mapping[str, Chart]) -> list[str]:
    """Patients outside the lease, and linked to it by merges, who must be looked at again."""
    outside = charts.keys() - lease.rows.keys()
    if not outside:
        return []
    # What arrives under a retired number changes the chart of its survivor, and maybe of a former one.
    retired = any(charts[key].merged_into for key in charts.keys() & lease.rows.keys())
    stored = connection.execute(sa.select(*patients.c["id", "merged_into"]).where(patients.c.id.in_(outside)))
    return [
        key
        for key, merged_into in stored
        for into in (charts[key].merged_into,)
        if merged_into != (into and into.id) or (retired and not into)
    ]


def _write(
    db: Database,
    connection: sa.Connection,
    lease: Lease,
    changes: list[tuple[dict[str, Any], bytes]],
    destinations: Sequence[Destination],
) -> None:
    now = datetime.now(UTC)
    changes.sort(key=lambda change: change[0]["id"])
    versions = [
        {"eye_id": row["id"], "version": row["version"], "created": now, "bundle": row.pop("bundle")}
        | {"result": data}
        for row, data in changes
    ]
    bulk.insert(connection, _upsert_eye(db), [row | {"updated": now} for row, _ in changes])
    bulk.insert(connection, _INSERT_RESULT, versions)
    for destination in destinations:
        due = [
            {"eye_id": row["id"], "destination": destination.value, "revision": 1, "changed": time.time()}
            | {"backlog": patient.backlog, "message_id": patient.message_id}
            for row, _ in changes
            for patient in (lease.rows[row["patient_id"]],)
        ]
        bulk.insert(connection, _upsert_outbox(db), due)


def _searchable(result: Result) -> dict[str, Any]:
    found, measured = result.assessment, result.assessment.measured
    row: dict[str, Any] = {
        "patient_id": result.patient.id,
        "eye": found.eye.value,
        "bundle": found.bundle,
        "withdrawn": result.withdrawn,
        "deceased": result.deceased,
        "last_test": found.last_test,
        "last_seen": found.last_seen,
        "next_test": found.next_test,
        "priority": None if result.withdrawn else found.priority and found.priority.value,
        "headline": found.headline,
        "md": measured and measured.md,
        "md_slope": measured and measured.md_slope and measured.md_slope.estimate,
        "modelled_md": found.md and found.md.estimate,
        "md_rate": found.shown_rate and found.shown_rate.estimate,
        "preliminary": found.central_field is not None and found.central_field.preliminary,
        "needs_10_2": found.central_field is not None and found.central_field.order_test,
        "flags": "".join(f" {flag.code}" for flag in found.flags if not result.withdrawn) + " ",
        "task": result.task and result.task.value,
        "focus": result.focus().value,
        "urgency": urgency(found),
    }
    for model in Model:
        risk = None if result.withdrawn else found.risk(model)
        row[model.key], row[f"{model.key}_level"] = risk and risk.probability, risk and str(risk.level)
    return row


def _details(chart: Chart | None) -> dict[str, Any]:
    if chart is None:
        return {}
    person = chart.person
    return {
        "family": person.family and message_rows.text(person.family),
        "given": person.given and message_rows.text(person.given),
        "search": message_rows.text(searchable(chart.patient.number, person.family, person.given)),
        "birth_date": None if person.birth_date_estimated else person.birth_date,
        "sex": person.sex and person.sex.value,
        "deceased": person.deceased,
        "merged_into": chart.merged_into and chart.merged_into.id,
    }


@cache
def _upsert_eye(db: Database) -> sa.Insert:
    insert = db.insert(eyes)
    fixed = ("id", "patient_id", "eye")
    columns = {column.name: insert.excluded[column.name] for column in eyes.c if column.name not in fixed}
    return insert.on_conflict_do_update(index_elements=["id"], set_=columns)


@cache
def _upsert_outbox(db: Database) -> sa.Insert:
    insert = db.insert(outbox)
    new = insert.excluded
    columns = queue.raised(outbox, outbox.c.delivered, new.changed, new.backlog) | {
        "message_id": new.message_id
    }
    return insert.on_conflict_do_update(index_elements=["eye_id", "destination"], set_=columns)
