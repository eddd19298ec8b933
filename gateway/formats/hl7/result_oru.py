"""An eye's result as an ORU^R01, for systems without FHIR."""

from collections.abc import Collection, Iterator

from gateway.formats.hl7 import exam_oru
from gateway.formats.hl7.acks import APPLICATION
from gateway.formats.hl7.text import escape
from gateway.formats.hl7.times import stamp
from gateway.formats.hl7.vocabulary import ASSESSMENT
from gateway.record import sentences
from gateway.record.identity import Person, stable_id
from gateway.record.results import Version
from gateway.terminology import codes
from gateway.terminology.codes import Code
from ml.results import Assessment, Interval, Level, Measured, Model, Priority

_Fields = dict[int, str]


def oru(
    version: Version,
    models: Collection[Model] = tuple(Model),
    person: Person | None = None,
    receiver: str = "",
    facility: str = "",
) -> bytes:
    """Each version replaces the eye's earlier ones whole. The same version always gives the same bytes."""
    result, assessment = version.result, version.result.assessment
    status = "X" if result.withdrawn else "F" if version.number == 1 else "C"
    order = {
        1: "1",
        3: f"{version.eye_id}^{APPLICATION}",
        4: exam_oru.coded(ASSESSMENT, f"Glaucoma assessment, {assessment.eye.side} eye"),
        7: stamp(assessment.last_test),
        22: stamp(version.created),
        25: status,
    }
    rows = list(_rows(assessment, models))
    for row in rows:
        row |= {11: "W", 5: '""', 7: "", 8: ""} if result.withdrawn else {11: row.get(11, status)}
    # A receiver drops a control id that it has seen, so whatever changes the message changes the id.
    control_id = stable_id(version.eye_id, version.number, status, *sorted(models))
    return exam_oru.message(
        exam_oru.header(APPLICATION, "", escape(receiver), escape(facility), version.created, control_id),
        exam_oru.pid(result.patient, person),
        exam_oru.segment("OBR", order),
        *(exam_oru.segment("OBX", {1: str(number)} | row) for number, row in enumerate(rows, 1)),
    )


def _rows(assessment: Assessment, models: Collection[Model]) -> Iterator[_Fields]:
    yield {2: "CWE", 3: exam_oru.coded(codes.EYE, "Eye"), 5: exam_oru.eye(assessment.eye)}
    if priority := assessment.priority_of(models):
        coded = exam_oru.coded(Code(codes.OURS, priority), priority.action)
        yield _row("CWE", "PRIORITY", "Priority", coded) | {8: _abnormal(priority)}
    elif assessment.priority is None:
        yield _text("NOTICE", "Notice", sentences.UNPRIORITISED)
    if set(models) == set(Model):  # the summary draws on every model
        yield _text("SUMMARY", "Conclusion", assessment.summary)
    for model in Model:
        if model in models:
            yield from _model(assessment, model)
    for number, flag in enumerate(assessment.flags_of(models), 1):
        coded = exam_oru.coded(Code(codes.OURS, flag.code), flag.text)
        yield _row("CWE", "FLAG", "Flag", coded) | {
            4: str(number),
            8: "A" if flag.opens_task else "",
        }
    yield _text("MODEL", "Computed by AI, for decision support only", f"Isopter models {assessment.bundle}")


def _model(assessment: Assessment, model: Model) -> Iterator[_Fields]:
    code, name, risk = model.upper(), model.spec.risk_name, assessment.risk(model)
    if risk is None:
        yield _text(code, name, f"Not assessed: {assessment.absent.get(model, 'inputs are absent')}")
        return
    status = {11: "P"} if assessment.is_preliminary(model) else {}
    percent = exam_oru.number(round(100 * risk.probability, 1))
    yield (_row("NM", code, name, percent) | {6: "%", 8: "H" if risk.level is Level.HIGH else ""} | status)
    yield _text(f"{code}-LEVEL", f"{name}, in a word", risk.level) | status
    if model is Model.PROGRESSION:
        yield from _figures(assessment)


def _abnormal(priority: Priority) -> str:
    return "AA" if priority is Priority.URGENT else "A" if priority.opens_task else ""


def _figures(assessment: Assessment) -> Iterator[_Fields]:
    if assessment.measured:
        yield from _measured("MEASURED-MD", "Measured MD", assessment.measured)
    yield from _interval("MODELLED-MD", "Modelled MD", assessment.md, "dB")
    if rate := assessment.shown_rate:
        lately = ", lately" if assessment.overall_md_rate else ""
        yield from _interval("MD-RATE", f"Modelled rate of change of MD{lately}", rate, "dB/a")
        overall = assessment.overall_md_rate
        yield from _interval("OVERALL-MD-RATE", "Modelled rate of change of MD, overall", overall, "dB/a")
        yield from _interval("VFI-RATE", "Modelled rate of change of VFI", assessment.vfi_rate, "%/a")
    if central := assessment.ten_two:
        yield from _measured("TEN-TWO-MD", "Measured 10-2 MD", central.measured)
        yield from _interval("TEN-TWO-RATE", "Modelled rate of change of 10-2 MD", central.md_rate, "dB/a")


def _measured(code: str, name: str, measured: Measured) -> Iterator[_Fields]:
    yield _row("NM", code, name, exam_oru.number(round(measured.md, 2))) | {6: "dB", 14: stamp(measured.date)}
    yield from _interval(f"{code}-SLOPE", f"{name}, slope by plain regression", measured.md_slope, "dB/a")
    if measured.note:
        yield _text(f"{code}-NOTE", "Why the modelled figures differ", measured.note)


def _interval(code: str, name: str, interval: Interval | None, unit: str) -> Iterator[_Fields]:
    # Not in OBX-7, which a receiver would show as the normal range.
    if interval:
        for suffix, part, value in (
            ("", "", interval.estimate),
            ("-LOW", ", low end of 90% interval", interval.low),
            ("-HIGH", ", high end of 90% interval", interval.high),
        ):
            yield _row("NM", code + suffix, name + part, exam_oru.number(round(value, 2))) | {6: unit}


def _text(code: str, name: str, text: str) -> _Fields:
    return _row("TX", code, name, escape(text))


def _row(kind: str, code: str, name: str, value: str) -> _Fields:
    return {2: kind, 3: exam_oru.coded(Code(codes.OURS, code), name), 5: value}
