"""What was read from a message of any format, as lines for a terminal."""

from collections.abc import Iterator

from gateway.record.facts import Demographics, ExamReport, Fact, Merge, Procedure, Unread
from gateway.record.field_scales import UNSEEN_DEVIATION
from gateway.record.findings import Findings, Layer, TestedPlace, as_tested
from ml.clinical.exams import MEASURES, NOT_SEEN, Exam, Points


def describe(fact: Fact) -> Iterator[str]:
    who = f"Patient {fact.patient.number} of {fact.patient.authority}"
    if isinstance(fact, ExamReport) and (said := fact.exam or fact.patch):
        eye = f"{said.eye.side} eye" if said.eye else "either eye"
        when = said.time.isoformat(" ", "minutes") if said.time else said.day or "any date"
        details = filter(None, (eye, str(when), said.pattern, said.strategy, said.device, fact.status))
        yield f"{who}: {', '.join(details)}"
        yield from (f"  {line}" for line in _measurements(said))
    elif isinstance(fact, Unread):
        yield f"{who}: results are marked incomplete until this message is read"
    elif isinstance(fact, Merge):
        yield f"{who}: merged into {fact.into.number} of {fact.into.authority}"
    elif isinstance(fact, Procedure):
        done = fact.surgery
        deleted = ", deleted" if fact.withdrawn else ""
        yield f"{who}: {done.operation} surgery, {done.eye.side} eye, {done.day}{deleted}"
    elif isinstance(fact, Demographics) and (person := fact.person):
        known = person.family, person.given, person.birth_date, person.sex, person.deceased and "has died"
        yield f"{who}: {', '.join(str(detail) for detail in known if detail)}"


def _measurements(said: Exam | Findings) -> Iterator[str]:
    for name, value in said.values.items():
        unit = MEASURES[name].unit
        yield f"{MEASURES[name].label}: {value:g} {'' if unit == '1' else unit}".rstrip()
    for layer in Layer:
        if isinstance(said, Findings):
            places, points = said.points.get(layer, ((), ()))
        else:
            places, points = as_tested(said.pattern, said.eye) if said.pattern else (), getattr(said, layer)
        if points:
            yield f"{layer.replace('_', ' ').capitalize()}, dB, as on the printout:"
            yield from _grid(places, points, layer)


def _grid(places: tuple[TestedPlace, ...], points: Points, layer: Layer) -> Iterator[str]:
    cells = {place: _cell(value, layer) for place, value in zip(places, points, strict=True)}
    columns = sorted({x for x, _ in places})
    for y in sorted({y for _, y in places}, reverse=True):
        yield "".join(cells.get((x, y), "").rjust(4) for x in columns).rstrip()


def _cell(value: float | None, layer: Layer) -> str:
    unseen = NOT_SEEN if layer is Layer.SENSITIVITY else UNSEEN_DEVIATION
    return "." if value is None else "<0" if value == unseen else f"{value:.0f}"
