"""A simulated clinic, as the HL7 messages that its perimeter and OCT would have sent."""

from datetime import date

from gateway.formats.hl7.exam_oru import oru
from gateway.record.identity import PatientId, Person
from ml.clinical.exams import Kind
from ml.simulate import clinic

_SENDERS = {Kind.FIELD: "PERIMETER", Kind.OCT: "OCT", Kind.CLINICAL: "CLINIC"}


def clinic_messages(patients: int, seed: int = 1, first_number: int = 100_001) -> list[bytes]:
    """In date order, as a backlog arrives."""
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


def without_its_eye(message: bytes) -> bytes:
    """Another exam like this one, which the gateway must hold, since it never guesses an eye."""
    segments = [segment for segment in message.split(b"\r") if b"|EYE^" not in segment]
    return b"\r".join(segments).replace(b"\rOBR|1||", b"\rOBR|1||R")
