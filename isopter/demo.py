"""`isopter demo`: a gateway in a temporary folder, fed a simulated clinic through its own MLLP port."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from gateway.delivery.mllp_client import Client
from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from gateway.server import Ports
from gateway.settings import Settings
from gateway.store import results, tokens
from gateway.store.database import Database
from gateway.store.status import status
from gateway.web.auth.access import one_time_code
from gateway.web.console import wording
from isopter import service
from ml.clinical.exams import Kind
from ml.errors import IsopterError
from ml.results import Interval
from ml.simulate import clinic

# Later waves give the console earlier predictions to score.
_WAVES = 4
_CONNECTIONS = 8
_PATIENCE_SECONDS = 180
_SENDERS = {Kind.FIELD: "PERIMETER", Kind.OCT: "OCT", Kind.CLINICAL: "CLINIC"}


async def run(settings: Settings, patients: int, stay: bool) -> None:
    db = Database.open(settings)
    async with service.running(settings, db) as ports:
        stop = service.stop_signal()
        await asyncio.to_thread(_show, settings, db, ports, patients, stop)
        if stay and not stop.is_set():
            print("Press Ctrl-C to stop. Nothing is kept.", flush=True)
            await stop.wait()
    db.close()


def clinic_messages(patients: int, seed: int = 1, first_number: int = 100_001) -> list[bytes]:
    """A simulated clinic's HL7 messages, in date order, as a backlog arrives."""
    dated = []
    for number, eyes in enumerate(clinic(patients, seed, date.today()), first_number):
        patient = PatientId("DEMO", str(number))
        person = Person(
            "Simulated", f"Patient {number - first_number + 1}", eyes[0].birth_date, sex=eyes[0].sex
        )
        dated += [
            (
                exam.day,
                oru(exam, patient, person, order=f"{number}-{exam.id}", application=_SENDERS[exam.kind]),
            )
            for eye in eyes
            for exam in eye.exams
        ]
    return [message for _, message in sorted(dated, key=lambda pair: pair[0])]


def _without_its_eye(message: bytes) -> bytes:
    """Another exam like this one, which the gateway must hold, since it never guesses an eye."""
    segments = [segment for segment in message.split(b"\r") if b"|EYE^" not in segment]
    return b"\r".join(segments).replace(b"\rOBR|1||", b"\rOBR|1||R")


def _show(settings: Settings, db: Database, ports: Ports, patients: int, stop: asyncio.Event) -> None:
    console = Console(highlight=False)
    messages = clinic_messages(patients)
    messages.append(_without_its_eye(next(m for m in reversed(messages) if b"|PERIMETER|" in m)))
    codes: Counter[str] = Counter()
    with Progress(console=console, transient=True) as progress, ThreadPoolExecutor(_CONNECTIONS) as senders:
        task = progress.add_task("Sending a simulated clinic over MLLP", total=len(messages))

        def send(share: list[bytes]) -> list[str]:
            with Client(settings.host, ports.mllp) as client:
                return [ack.code for message in share if (ack := client.send(message))]

        size = -(-len(messages) // _WAVES)
        for wave in (messages[start : start + size] for start in range(0, len(messages), size)):
            for answers in senders.map(send, [wave[i::_CONNECTIONS] for i in range(_CONNECTIONS)]):
                codes.update(answers)
                progress.advance(task, len(answers))
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while status(db).pending and not stop.is_set():
                if time.monotonic() > deadline:
                    raise IsopterError("The worker has not assessed the clinic. Its log lines above say why.")
                time.sleep(0.05)
            if stop.is_set():
                return

    console.print(
        f"Sent {len(messages):,} results of {patients} simulated patients to MLLP port {ports.mllp}: "
        f"{codes['AA']:,} accepted, and {codes['AE']} held for naming no eye.\n"
    )
    console.print(_most_pressing(db))
    token = tokens.ensure_admin(db, settings)
    base = f"http://{settings.host}:{ports.http}"
    print(f"Console: {base}/sign-in?code={one_time_code(db, token)}")
    print(f"FHIR:    curl -H 'Authorization: Bearer {token}' {base}/fhir/RiskAssessment", flush=True)


def _most_pressing(db: Database) -> Table:
    headings = "Patient", "Eye", "Priority", "Why", "Measured\nMD, slope", "Modelled\nMD, rate"
    table = Table(*headings, title="The most pressing eyes", title_justify="left", box=box.SIMPLE_HEAD)
    actions = {}
    for version in results.most_pressing(db, 10):
        found = version.result.assessment
        measured, rate = found.measured, found.shown_rate
        slope = measured.md_slope if measured else None
        table.add_row(
            version.result.patient.number,
            found.eye,
            found.priority,
            found.headline,
            _pair(measured.md, slope) if measured else "",
            _pair(found.md.estimate, rate) if found.md else "",
        )
        if found.priority:
            actions[found.priority] = f"{found.priority}: {found.priority.action}"
    table.caption = "\n".join(["MD is in dB, and its slope and rate in dB a year.", *actions.values()])
    table.caption_justify = "left"
    return table


def _pair(md: float, rate: Interval | None) -> str:
    return f"{wording.signed(md)}, {wording.signed(rate.estimate if rate else None, 2)}"
