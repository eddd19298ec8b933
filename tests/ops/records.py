"""A small simulated record with rows in every table, and ways to look at a whole database.

`python -m tests.ops.records` writes the stored fixture of the present schema. A released one never changes.
"""

import json
import tempfile
from datetime import date
from pathlib import Path

import msgspec
import sqlalchemy as sa

from gateway.record.facts import (
    Baseline,
    Demographics,
    ExamReport,
    Exclusion,
    Merge,
    Procedure,
    Unmerge,
    Unread,
)
from gateway.record.identity import PatientId, Person
from gateway.record.messages import Problem
from gateway.record.results import Destination
from gateway.record.reviews import review_of
from gateway.settings import Settings
from gateway.store import (
    audit,
    backup,
    charts,
    migrations,
    model_bundles,
    notes,
    record,
    resources,
    results,
    tokens,
)
from gateway.store.database import Database
from gateway.store.schema import metadata, outbox
from ml.clinical.exams import Eye, Operation, Surgery
from ml.results import FlagCode, Priority
from ml.simulate.patients import clinic
from tests.support.facts import DAY, A, B, C, arrival, at, patch, report, withdrawal

FIXTURES = Path(__file__).parents[1] / "fixtures"


def assess(db):
    from workers.assess import Assessor

    assessor = Assessor(db, list(Destination))
    while assessor.run():
        pass


def fill(db):
    person, d = Person("Sample", "Patiënt", date(1956, 2, 14)), PatientId("urn:oid:1.2.3", "4")
    exams = [exam for history in next(iter(clinic(1, 0, date(2024, 1, 1)))) for exam in history.exams]
    operation = Surgery(Eye.OD, DAY, next(iter(Operation)), "Trabeculectomy")
    facts = [
        *(
            ExamReport(patient=A, at=at(0), key=f"A{n}", exam=exam, person=person)
            for n, exam in enumerate(exams)
        ),
        Demographics(patient=A, at=at(1), person=person),
        Procedure(patient=A, at=at(1), key="P", surgery=operation),
        report("B1", patient=B),
        patch("B1", B, values={"md": -3.0}),
        report("B2", patient=B, eye=Eye.OS),
        withdrawal("B2", B),
        report("C1", patient=C, day=date(2021, 3, 2)),
        Merge(patient=C, into=B, at=at(2)),
        Merge(patient=d, into=A, at=at(2)),
    ]
    unread = arrival(Unread(patient=A, key="U", eye=Eye.OS), problems=[Problem("OBX^1^5", "not a number")])
    *_, held = record.commit(db, [*map(arrival, facts), arrival(body=b"\0\xff\\ skipped"), unread])
    assess(db)
    by = {"patient": A, "at": at(3), "by": "reviewer"}
    record.decide(db, Exclusion(exam=exams[0].id, note="Lens rim artefact", **by))
    record.decide(db, Baseline(eye=Eye.OD, day=exams[1].day, **by))
    seen = review_of(results.history(db, f"{A.id}-od")[0].result.assessment, A, "reviewer", agrees=True)
    urgent = {FlagCode.POSSIBLY_NEUROLOGICAL: Priority.URGENT}
    record.decide(db, msgspec.structs.replace(seen, at=at(3), flags=frozenset(urgent), priorities=urgent))
    record.decide(db, Unmerge(**by | {"patient": d}, into=A))
    assess(db)
    kept = resources.StoredResource(
        "Patient/1", A.id, at(0), b"digest", b"\x90", b'{"resourceType":"Patient"}'
    )
    resources.keep(db, [kept], {held.message_id: ["Patient/2"]}, 60)
    with db.write() as connection:
        sent = outbox.update().where(outbox.c.eye_id.startswith(A.id), outbox.c.destination == "fhir")
        connection.execute(
            sent.values(delivered=outbox.c.revision, remote={"server": "https://fhir.example"})
        )
    model_bundles.add(db, "example", {"manifest.json": b"{}"})
    tokens.create(db, "engine", [tokens.Scope.SEND])
    audit.record(db, "reviewer", "read", [A.id])
    notes.put(db, "example", {"text": "é\t\\", "nothing": None})


def rows(db):
    with db.read() as connection:
        return {
            table.name: [
                tuple(row) for row in connection.execute(sa.select(table).order_by(*table.primary_key))
            ]
            for table in metadata.sorted_tables
        }


def meaning(db):
    """Every chart and result as the code reads them, in JSON's terms."""
    ids = [patient_id for batch in charts.patient_ids(db) for patient_id in batch]
    found = {
        "charts": {
            chart.id: [chart.person, chart.merged_into, chart.decisions, chart.unread, chart.histories()]
            for chart in charts.load(db, ids).values()
        },
        "results": {row[0]: results.history(db, row[0]) for row in rows(db)["eyes"]},
    }
    return json.loads(msgspec.json.encode(found, order="deterministic"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(source := Database.open(Settings(data_dir=Path(folder), database_url=None)))
        stored = FIXTURES / f"record-{migrations.REVISION}.backup"
        stored.unlink(missing_ok=True)
        backup.back_up(source, stored)
        stored.with_suffix(".json").write_text(json.dumps(meaning(source), separators=(",", ":")) + "\n")
