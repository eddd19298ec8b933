"""Simulated ORU messages, and what the gateway made of them."""

import random
import uuid
from datetime import date, timedelta

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Exam, Eye, Sex
from ml.clinical.grids import BLIND_SPOT, Pattern

PERSON = Person("Sample", "Patient", date(1955, 2, 14), sex=Sex.FEMALE)


def new_patient():
    return PatientId("HOSPITAL", uuid.uuid4().hex[:12].upper())


def fields(count=6, eye=Eye.OD, db_per_year=-0.2, seed=0, days_apart=183):
    """Half-yearly 24-2s that end a month ago, losing sensitivity above the horizontal."""
    noise = random.Random(seed)
    first = date.today() - timedelta(30 + days_apart * (count - 1))
    return [
        Exam(
            eye,
            first + timedelta(days_apart * visit),
            pattern=Pattern.P24_2,
            sensitivity=tuple(
                None
                if point in BLIND_SPOT[Pattern.P24_2]
                else float(max(0, round(29 + (point < 27) * db_per_year * visit + noise.gauss(0, 1.3))))
                for point in range(54)
            ),
        )
        for visit in range(count)
    ]


def orus(patient, exams, **options):
    return [oru(exam, patient, PERSON, **options) for exam in exams]


def adt_merge(retired, survivor, when="20240101120000+0000"):
    return (
        f"MSH|^~\\&|PAS|HOSPITAL|ISOPTER|HOSPITAL|{when}||ADT^A40^ADT_A39|{uuid.uuid4().hex[:16]}|P|2.5.1\r"
        f"EVN|A40|{when}\rPID|1||{survivor.number}^^^{survivor.authority}^MR||Sample^Patient||19550214|F\r"
        f"MRG|{retired.number}^^^{retired.authority}^MR\r"
    )


def accepted(acks):
    return all("\rMSA|AA|" in ack for ack in acks)


def risk(gateway, patient, eye=Eye.OD, method="progression"):
    """The RiskAssessment, or None."""
    reply = gateway.http.get(f"/fhir/RiskAssessment/{patient.id}-{eye.lower()}-{method}")
    return None if reply.status_code == 404 else reply.raise_for_status().json()
