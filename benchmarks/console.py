"""Times every page of the console on a large store, on both databases.

    uv run python -m benchmarks.console [--eyes 100000] [--messages 200000]

A simulated clinic is assessed for real, and its rows are copied until the store is full. Only the patients
whom a timed page shows are then given their exams, which keeps the filling to about a minute.
"""

import argparse
import statistics
import tempfile
import time
from datetime import UTC, date, datetime, timedelta

import psutil
import sqlalchemy as sa
from msgspec.structs import replace

from gateway.formats.hl7.exam_oru import oru
from gateway.monitoring import quality
from gateway.record.facts import ExamReport
from gateway.record.identity import PatientId, Person
from gateway.record.messages import Arrival, Format, Reading
from gateway.store import charts, record, schema, worklist
from gateway.store.worklist import Order, Query, View
from gateway.web.console.worklist import PAGE
from ml.results import FlagCode
from ml.simulate import clinic
from tests.support.gateway import Gateway
from tests.support.servers import Postgres

TEMPLATES = 60
SENDERS = 8
LONG = PatientId("HOSPITAL", "long")
SMITHS = range(100, 50_000, 50)


def patient(number):
    return PatientId("HOSPITAL", str(100_000 + number))


def person(who, born=None):
    common = who != LONG and int(who.number) - 100_000 in SMITHS
    return Person("Sample-Smith" if common else "Sample", "Patient", born)


LISTS = {
    "worklist": ("/", Query(), 0),
    "worklist, by risk": ("/?view=everyone&order=rapid", Query(View.EVERYONE, Order.RAPID), 0),
    "worklist, overdue": ("/?view=overdue", Query(View.OVERDUE, Order.DUE), 0),
    "worklist, one flag": ("/?flag=progression", Query(flag=FlagCode.PROGRESSION), 0),
    "worklist, page 100": ("/?view=followed&page=100", Query(View.FOLLOWED), 99 * PAGE),
    "search, one patient": ("/?q=100003", Query(View.EVERYONE, patients=[patient(3).id]), 0),
    "search, 1,000 patients": (
        "/?q=sample+smith",
        Query(View.EVERYONE, patients=[patient(n).id for n in SMITHS]),
        0,
    ),
}


def arrivals(who, histories):
    details = person(who, histories[0].birth_date)
    for exam in (exam for history in histories for exam in history.exams):
        key = f"{who.number}-{exam.id}"
        facts = [ExamReport(patient=who, person=details, key=key, exam=exam)]
        yield Arrival(
            Format.HL7, oru(exam, who, details, order=key), Reading("PERIMETER", key, "ORU^R01", facts)
        )


def lengthened(history, tests):
    fields = [exam for exam in history.exams if exam.pattern]
    days = [date.today() - timedelta(45 * back) for back in range(tests, 0, -1)]
    exams = [replace(fields[n % len(fields)], day=day, id=f"{history.eye}{n}") for n, day in enumerate(days)]
    return replace(history, exams=tuple(exams))


def insert(db, table, rows):
    rows = iter(rows)
    while batch := [row for _, row in zip(range(2000), rows, strict=False)]:
        with db.write() as connection:
            connection.execute(table.insert(), batch)


def copy_rows(db, eyes, messages):
    with db.read() as connection:
        people = {row.id: row._asdict() for row in connection.execute(sa.select(schema.patients))}
        listed = [row._asdict() for row in connection.execute(sa.select(schema.eyes))]
        message = connection.execute(sa.select(schema.messages).limit(1)).one()._asdict()
    del message["id"]
    own = {name: [row for row in listed if row["patient_id"] == name] for name in people}
    copies = [(patient(n), patient(n % TEMPLATES).id) for n in range(TEMPLATES, eyes // 2)]
    named = (
        {
            "id": who.id,
            "number": who.number,
            "search": worklist.searchable(who.number, person(who).family, "Patient"),
        }
        for who, _ in copies
    )
    insert(db, schema.patients, (people[like] | new for new, (_, like) in zip(named, copies, strict=True)))
    insert(
        db,
        schema.eyes,
        (
            row | {"id": who.id + row["id"][-3:], "patient_id": who.id}
            for who, like in copies
            for row in own[like]
        ),
    )
    # The worst case for the senders' page: every message is inside the fortnight that it counts.
    times = [datetime.now(UTC) - timedelta(days=13) * (1 - n / messages) for n in range(messages)]
    insert(
        db,
        schema.messages,
        (
            message
            | {
                "digest": n.to_bytes(16),
                "received": at,
                "sender": f"DEVICE{n % SENDERS}",
                "control_id": f"C{n}",
            }
            for n, at in enumerate(times)
        ),
    )
    entry = {"actor": "sample", "action": "view-patient", "detail": ""}
    insert(
        db,
        schema.audit,
        (entry | {"at": at, "patients": copies[n % len(copies)][0].id} for n, at in enumerate(times)),
    )


def fill(gateway, db, eyes, messages):
    simulated = clinic(TEMPLATES, 0, date.today())
    for number, histories in enumerate(simulated):
        record.commit(db, list(arrivals(patient(number), histories)))
    gateway.settle()
    copy_rows(db, eyes, messages)
    shown = {
        who
        for _, query, skip in LISTS.values()
        for _, who in worklist.find(db, query, 2 * PAGE, max(skip - 10, 0))
    }
    for number in worklist.numbers(db, shown).values():
        who = PatientId("HOSPITAL", number)
        record.commit(db, list(arrivals(who, simulated[(int(number) - 100_000) % TEMPLATES])))
        with db.write() as connection:
            connection.execute(
                schema.eyes.update().where(schema.eyes.c.patient_id == who.id).values(digest=b"")
            )
    record.commit(db, list(arrivals(LONG, [lengthened(history, 200) for history in simulated[1]])))
    gateway.settle()
    if not db.is_sqlite:  # as the server would have done by itself, had the rows come over years
        with db.engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")
    list(quality.refresh(db))


def pages(db):
    usual, long = (f"/console/patients/{who.id}" for who in (patient(3), LONG))
    entry = charts.load(db, [patient(3).id])[patient(3).id].exams[0]
    past = date.today() - timedelta(12)
    return {name: url for name, (url, _, _) in LISTS.items()} | {
        "patient, 16 fields an eye": usual,
        "patient, 200 fields an eye": long,
        "exam": f"{usual}/exams/{entry.observation_id}",
        "report": f"{usual}/report",
        "model": "/console/model",
        "senders": "/console/senders",
        "messages": "/console/messages",
        "messages, by patient": "/console/messages?patient=100003",
        "messages, by control id": "/console/messages?control_id=C77",
        "messages, by date": f"/console/messages?since={past}&until={past}",
        "messages, by sender": "/console/messages?sender=device3",
        "messages, by an unknown sender": "/console/messages?sender=nobody",
        "messages, by a rare state": "/console/messages?state=dismissed",
        "message": f"/console/messages/{entry.messages[0]}",
        "parked": "/console/parked",
        "audit": "/console/audit",
        "audit, by patient": "/console/audit?patient=100077",
    }


def measure(database, eyes, messages, **settings):
    with tempfile.TemporaryDirectory() as folder, Gateway(folder, **settings) as gateway:
        db, server = gateway.database(), psutil.Process(gateway.process.pid)
        fill(gateway, db, eyes, messages)
        print(f"\n| On {database} | First, ms | Median of 9, ms | Gateway's CPU, ms | kB |")
        print("|---|--:|--:|--:|--:|")
        for name, url in pages(db).items():
            times = []
            for run in range(10):
                if run == 1:
                    cpu = sum(server.cpu_times()[:2])
                start = time.perf_counter()
                page = gateway.http.get(url).raise_for_status()
                times.append(1000 * (time.perf_counter() - start))
            cpu = 1000 * (sum(server.cpu_times()[:2]) - cpu) / 9
            if name in LISTS:
                assert 'class="field greyscale"' in page.text, f"{name} drew no field"
            median = statistics.median(times[1:])
            print(f"| {name} | {times[0]:.0f} | {median:.0f} | {cpu:.0f} | {len(page.content) / 1000:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--eyes", type=int, default=100_000)
    parser.add_argument("--messages", type=int, default=200_000)
    options = parser.parse_args()
    measure("SQLite", options.eyes, options.messages)
    with Postgres() as postgres:
        measure("PostgreSQL", options.eyes, options.messages, database_url=postgres.url())


if __name__ == "__main__":
    main()
