"""An exam as an ORU^R01 in Isopter's own layout."""

from collections.abc import Iterator
from datetime import UTC, datetime, time

import msgspec

from gateway.formats.hl7.text import escape
from gateway.formats.hl7.times import stamp
from gateway.record.findings import as_tested
from gateway.record.identity import PatientId, Person, stable_id
from gateway.terminology import codes
from gateway.terminology.codes import Code
from ml.clinical.exams import LOGMAR, MEASURES, NOT_SEEN, Exam, Eye, Kind

_STUDY_NAMES = {
    Kind.FIELD: "Perimetry study",
    Kind.OCT: "RNFL thickness by OCT",
    Kind.CLINICAL: "Eye measurements",
}


def oru(
    exam: Exam,
    patient: PatientId,
    person: Person | None = None,
    *,
    order: str | None = None,
    status: str = "F",
    sent: datetime | None = None,
    control_id: str | None = None,
    application: str = "PERIMETER",
    facility: str = "EYECLINIC",
) -> bytes:
    """`order` is OBR-3 and `status` OBR-25. What is not given follows from the exam."""
    order = order or exam.id or stable_id(patient.id, msgspec.json.encode(exam).decode())
    sent = sent or exam.time or datetime.combine(exam.day, time(12), UTC)
    control_id = control_id or stable_id(patient.id, order, status, sent, exam.eye)
    study = coded(codes.code_for(codes.STUDIES, exam.kind), _STUDY_NAMES[exam.kind])
    rest = {11: "F" if status in "FA" else status, 18: escape(exam.device or "")}
    filler = f"{escape(order)}^{escape(application)}"
    return message(
        header(escape(application), escape(facility), "ISOPTER", "", sent, control_id),
        pid(patient, person),
        segment("OBR", {1: "1", 3: filler, 4: study, 7: stamp(exam.time or exam.day), 25: status}),
        *(segment("OBX", {1: str(n)} | fields | rest) for n, fields in enumerate(_results(exam), 1)),
    )


def _results(exam: Exam) -> Iterator[dict[int, str]]:
    yield {2: "CWE", 3: coded(codes.EYE, "Eye"), 5: eye(exam.eye)}
    if exam.pattern:
        pattern = coded(codes.code_for(codes.PATTERNS, exam.pattern), exam.pattern)
        yield {2: "CWE", 3: coded(codes.PATTERN, "Test pattern"), 5: pattern}
    if exam.strategy:
        strategy = coded(codes.code_for(codes.STRATEGIES, exam.strategy), exam.strategy)
        yield {2: "CWE", 3: coded(codes.STRATEGY, "Test strategy"), 5: strategy}
    for name, value in exam.values.items():
        # The standard codes for acuity leave its scale open.
        measure = MEASURES[name]
        ours = Code(codes.OURS, name.upper())
        code = ours if measure.unit == LOGMAR else codes.measure_code(name, exam.eye)
        yield {2: "NM", 3: coded(code, measure.label), 5: number(value), 6: measure.unit}
    for code, layer in codes.LAYERS.items():
        points = getattr(exam, layer)
        if exam.pattern is None or points is None:
            continue
        name = coded(code, layer.replace("_", " ").capitalize())
        for (x, y), value in zip(as_tested(exam.pattern, exam.eye), points, strict=True):
            if value is not None:
                unseen = value == NOT_SEEN and points is exam.sensitivity
                kind, text = ("SN", "<^0") if unseen else ("NM", number(value))
                yield {2: kind, 3: name, 4: f"{x:g},{y:g}", 5: text, 6: "dB"}


def message(*segments: str) -> bytes:
    return "".join(segment + "\r" for segment in segments).encode()


def segment(name: str, fields: dict[int, str]) -> str:
    """`fields` are by number, and already escaped."""
    return "|".join([name, *(fields.get(field, "") for field in range(1, max(fields) + 1))]).rstrip("|")


def header(application: str, facility: str, receiver: str, site: str, sent: datetime, control_id: str) -> str:
    return (
        f"MSH|^~\\&|{application}|{facility}|{receiver}|{site}|{stamp(sent)}||ORU^R01^ORU_R01"
        f"|{escape(control_id)}|P|2.5.1||||||UNICODE UTF-8"
    )


def pid(patient: PatientId, person: Person | None) -> str:
    person = person or Person()
    authority = escape(patient.authority)
    if patient.authority.startswith("urn:oid:"):
        authority = f"&{authority.removeprefix('urn:oid:')}&ISO"
    born = stamp(person.birth_date) if person.birth_date else ""
    fields = {
        1: "1",
        3: f"{escape(patient.number)}^^^{authority}^MR",
        # PID-5 is required, and U marks a name as unspecified.
        5: f"{escape(person.family or '')}^{escape(person.given or '')}".rstrip("^") or "^^^^^^U",
        7: born[:6] if person.birth_date_estimated else born,
        8: person.sex or "",
        30: {True: "Y", False: "N", None: ""}[person.deceased],
    }
    return segment("PID", fields)


def coded(code: Code, name: str) -> str:
    return f"{code.code}^{escape(name)}^{code.system}"


def eye(eye: Eye) -> str:
    return coded(codes.code_for(codes.EYES, eye), f"{eye.side.capitalize()} eye")


def number(value: float) -> str:
    """NM has no exponent."""
    return f"{value + 0.0:.6f}".rstrip("0").rstrip(".")
