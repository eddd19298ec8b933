"""An exam as one Observation, with a component for each measure and each point."""

from functools import cache

import msgspec

from gateway.formats.fhir.terms import (
    HL7,
    Json,
    coded,
    concept,
    extension,
    identified,
    narrative,
    quantity,
)
from gateway.record.facts import Status
from gateway.record.findings import Layer, as_tested
from gateway.terminology import codes
from ml.clinical.exams import MEASURES, Exam, Eye, Kind
from ml.clinical.grids import Pattern

STATUSES = {
    Status.PRELIMINARY: "preliminary",
    Status.FINAL: "final",
    Status.CORRECTED: "corrected",
    Status.WITHDRAWN: "entered-in-error",
}
STUDY_NAMES = {Kind.FIELD: "Visual field", Kind.OCT: "OCT", Kind.CLINICAL: "Clinical measurements"}
_CATEGORY = [concept(f"{HL7}/observation-category", "exam")]


def observation(id: str, exam: Exam, status: Status, subject: Json) -> Json:
    """The components are already encoded, so only msgspec can write the result."""
    title = f"{STUDY_NAMES[exam.kind]}{f' {exam.pattern}' if exam.pattern else ''}, {exam.eye.side} eye"
    values = [f"{MEASURES[name].label}: {_shown(name, value)}" for name, value in exam.values.items()]
    resource = identified("Observation", id, "eye-exam") | {
        "text": narrative(f"{title}, {exam.day}", items=values),
        "status": STATUSES[status],
        "category": _CATEGORY,
        "code": coded(codes.code_for(codes.STUDIES, exam.kind), STUDY_NAMES[exam.kind]),
        "subject": subject,
        "effectiveDateTime": (exam.time or exam.day).isoformat(),
        "bodySite": _site(exam.eye),
    }
    if exam.strategy:
        resource["method"] = coded(codes.code_for(codes.STRATEGIES, exam.strategy), exam.strategy)
    if exam.device:
        resource["device"] = {"display": exam.device}
    components = [
        _measure_start(name, exam.eye) + _value(value, MEASURES[name].unit, MEASURES[name].threshold)
        for name, value in exam.values.items()
    ]
    if exam.pattern:
        components.insert(0, _pattern(exam.pattern))
        for layer in Layer:
            starts, floored = _point_starts(layer, exam.pattern, exam.eye), layer is Layer.SENSITIVITY
            for start, value in zip(starts, getattr(exam, layer) or (), strict=False):
                if value is not None:
                    components.append(start + _value(value, "dB", floored))
    resource["component"] = msgspec.Raw(b"[" + b",".join(components) + b"]")
    return resource


def _shown(name: str, value: float) -> str:
    unit = MEASURES[name].unit
    if MEASURES[name].threshold and value < 0:
        return "<0 dB"
    return f"{value:g}" if unit in ("1", "{ratio}") else f"{value:g} {unit.translate(dict.fromkeys(b'[]{}'))}"


def _site(eye: Eye) -> Json:
    return coded(codes.code_for(codes.EYES, eye), f"{eye.side.capitalize()} eye")


def _pattern(pattern: Pattern) -> bytes:
    value = coded(codes.code_for(codes.PATTERNS, pattern), pattern)
    return msgspec.json.encode({"code": coded(codes.PATTERN, "Test pattern"), "valueCodeableConcept": value})


# A field has over fifty components that differ only in their values, so each is a cached start
# ('{"code": ...,') joined to its end ('"valueQuantity": ...}').
def _start(component: Json) -> bytes:
    return msgspec.json.encode(component)[:-1] + b","


@cache
def _measure_start(name: str, eye: Eye) -> bytes:
    code = codes.measure_code(name, eye)
    # DICOM's newer eye codes are not in FHIR R4's copy of that system, so a validating server refuses them.
    if code.system == codes.DCM and code.code >= "131000":
        others = (other for other, meaning in codes.MEASURE_CODES.items() if meaning == (name, None))
        code = next(other for other in others if other.system in (codes.SCT, codes.OURS))
    return _start({"code": coded(code, MEASURES[name].label)})


@cache
def _point_starts(layer: Layer, pattern: Pattern, eye: Eye) -> list[bytes]:
    starts = []
    for x, y in as_tested(pattern, eye):
        place = [{"url": "x", "valueDecimal": x}, {"url": "y", "valueDecimal": y}]
        code = coded(codes.code_for(codes.LAYERS, layer), f"{layer.measure.label} at {x},{y}")
        starts.append(_start({"extension": [extension("point", extension=place)], "code": code}))
    return starts


def _value(value: float, unit: str, floored: bool) -> bytes:
    number = int(value) if value == int(value) else value
    measured = quantity(0, unit) | {"comparator": "<"} if floored and value < 0 else quantity(number, unit)
    return msgspec.json.encode({"valueQuantity": measured})[1:]
