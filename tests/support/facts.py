"""Short ways to write simulated facts."""

import itertools
from datetime import UTC, date, datetime, time, timedelta

from msgspec.structs import replace

from gateway.record.facts import ExamReport, Status
from gateway.record.findings import Findings
from gateway.record.identity import PatientId
from gateway.record.messages import Arrival, Format, Reading
from gateway.record.reviews import review_of
from ml.clinical.exams import Exam, Eye
from ml.clinical.grids import Pattern

A, B, C = (PatientId("HOSPITAL", number) for number in ("1", "2", "3"))
DAY = date(2020, 3, 2)
_bodies = itertools.count()


def at(minute):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(minutes=minute)


def field(md=-2.0, eye=Eye.OD, day=DAY, hour=9, **others):
    values = {"md": md, **others.pop("values", {})}
    return Exam(eye, day, hour and datetime.combine(day, time(hour), UTC), values, Pattern.P24_2, **others)


def report(key="K", md=-2.0, patient=A, minute=0, status=Status.FINAL, person=None, reported=None, **exam):
    details = {"patient": patient, "at": at(minute), "person": person, "reported": reported}
    return ExamReport(key=key, status=status, exam=field(md, **exam), **details)


def patch(key="K", patient=A, minute=1, status=Status.CORRECTED, **findings):
    return ExamReport(patient=patient, at=at(minute), key=key, status=status, patch=Findings(**findings))


def withdrawal(key="K", patient=A, minute=2, **findings):
    return patch(key, patient, minute, Status.WITHDRAWN, **findings)


def review(result, minute=1, agrees=True, by="clinic", note=""):
    """Of this result, as the console records it."""
    return replace(review_of(result.assessment, result.patient, by, agrees, note), at=at(minute))


def arrival(*facts, body=None, problems=()):
    reading = Reading("PERIMETER", "1", "ORU^R01", list(facts), list(problems))
    return Arrival(Format.HL7, body or b"message %d" % next(_bodies), reading)
