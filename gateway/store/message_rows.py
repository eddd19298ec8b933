"""An arrival as the record's rows. Making them needs no database, and they can pass between processes."""

from collections.abc import Iterable
from datetime import date
from hashlib import sha256
from typing import Any, TypedDict

import msgspec
from msgspec import Struct

from gateway.record.corrections import about
from gateway.record.facts import Decision, ExamReport, Fact, Merge, Status, Unmerge
from gateway.record.messages import Arrival, Reading, StoredResource
from ml.clinical.exams import Eye

CORRECTION = "correction"
EYE_BITS = {Eye.OD: 1, Eye.OS: 2, None: 0}
# JSON, since MessagePack would turn each time into UTC and lose the sender's offset.
encode_fact = msgspec.json.Encoder().encode
decode_fact = msgspec.json.Decoder(Fact).decode


class FactRow(TypedDict):
    """A fact under one patient, with what their row in the queue needs."""

    patient_id: str
    authority: str
    number: str
    eyes: int
    kind: str
    key: str | None
    day: date | None
    fact: bytes


class MessageRows(Struct, array_like=True):
    digest: bytes
    reading: dict[str, str]  # the message's columns that a replay may change
    message: dict[str, Any]  # its other columns
    facts: list[FactRow]
    kept: tuple[StoredResource, ...]
    awaits: tuple[str, ...]


def rows_of(arrival: Arrival) -> MessageRows:
    return MessageRows(
        digest=sha256(arrival.body).digest()[:16],
        reading=reading_columns(arrival.reading),
        message={
            "format": str(arrival.format),
            "origin": text(arrival.origin),
            "reply": arrival.reply,
            "body": arrival.body,
        },
        facts=fact_rows(arrival.reading.facts),
        kept=arrival.kept,
        awaits=arrival.awaits,
    )


def reading_columns(reading: Reading) -> dict[str, str]:
    return {
        "sender": text(reading.sender),
        "control_id": text(reading.control_id),
        "type": text(reading.type),
        "state": str(reading.state),
        "cause": text("\n".join(map(str, reading.problems)) or reading.skipped, 10_000),
    }


def fact_rows(facts: Iterable[Fact | Decision]) -> list[FactRow]:
    rows: list[FactRow] = []
    for fact in facts:
        kind, key, day, eye = str(fact.__struct_config__.tag), None, None, None
        if isinstance(fact, ExamReport):
            kind, exam = CORRECTION if fact.status is Status.CORRECTED else kind, about(fact)
            key, day, eye = text(fact.key), exam.day, exam.eye
        # A merge is filed under both numbers, so that either one's facts lead to the other.
        patients = (fact.patient, fact.into) if isinstance(fact, Merge | Unmerge) else (fact.patient,)
        rows += [
            {
                "patient_id": patient.id,
                "authority": text(patient.authority),
                "number": text(patient.number),
                "eyes": EYE_BITS[eye],
                "kind": kind,
                "key": key,
                "day": day,
                "fact": encode_fact(fact),
            }
            for patient in patients
        ]
    return rows


def text(value: str, most: int = 200) -> str:
    """Fit for a text column: PostgreSQL takes no NUL, and limits the size of index entries."""
    return value[:most].replace("\0", "\ufffd")
