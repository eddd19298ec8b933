"""Simulated traffic, and a client that waits for each ACK as an interface engine does."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from functools import cache

import msgspec
import uvloop

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Exam
from ml.clinical.grids import Pattern
from ml.simulate import clinic

FIELDS_AN_EYE = 5


@cache
def _templates() -> list[bytes]:
    """24-2s with their points and indices, about 4 KB and 60 OBX each, in date order."""
    dated: list[tuple[date, bytes]] = []
    for number, eyes in enumerate(clinic(130, 7, date.today())):
        patient = PatientId("HOSPITAL", f"@COPY@-{number}")
        person = Person("Simulated", "Patient", eyes[0].birth_date, sex=eyes[0].sex)
        for eye in eyes:
            fields: list[Exam] = [e for e in eye.exams if e.pattern is Pattern.P24_2 and e.sensitivity]
            for exam in fields[:FIELDS_AN_EYE]:
                values = {
                    name: exam.values[name]
                    for name in ("md", "psd", "false_positive_pct")
                    if name in exam.values
                }
                plain = msgspec.structs.replace(exam, values=values, device=None, strategy=None)
                order = f"@COPY@-{len(dated)}"
                dated.append((exam.day, oru(plain, patient, person, order=order, control_id=order)))
    return [message for _, message in sorted(dated[:1000])]


def messages(count: int, name: str = "A") -> Iterator[bytes]:
    """Clinics of up to 8,000 fields, one after another, each in date order and with patients of its own."""
    for start in range(0, count, 8000):
        copies = range(start // 1000, -(-min(start + 8000, count) // 1000))
        block = [t.replace(b"@COPY@", f"{name}{copy}".encode()) for t in _templates() for copy in copies]
        yield from block[: count - start]


@dataclass
class Sent:
    seconds: float
    waits: list[float]

    @property
    def per_second(self) -> int:
        return round(len(self.waits) / self.seconds)

    @property
    def p99_ms(self) -> float:
        return p99_ms(self.waits)


def p99_ms(seconds: list[float]) -> float:
    return round(sorted(seconds)[len(seconds) * 99 // 100] * 1000, 1)


def send(port: int, bodies: Iterator[bytes] | list[bytes], connections: int, reconnect: bool = False) -> Sent:
    """`reconnect` is for a server that hangs up after each message."""
    remaining, waits = iter(bodies), []

    async def connection() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for body in remaining:
            start = time.perf_counter()
            writer.write(b"\x0b" + body + b"\x1c\r")
            ack = await reader.readuntil(b"\x1c\r")
            waits.append(time.perf_counter() - start)
            if b"MSA|AA" not in ack:
                raise RuntimeError(f"not accepted: {ack!r}")
            if reconnect:
                writer.close()
                reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.close()

    async def everyone() -> None:
        await asyncio.gather(*(connection() for _ in range(connections)))

    start = time.perf_counter()
    uvloop.run(everyone())
    return Sent(time.perf_counter() - start, waits)
