"""An eye's result as a RiskAssessment for each model."""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import msgspec

from gateway.formats.fhir.terms import (
    AI_ASSERTED,
    HL7,
    SYSTEMS,
    Json,
    concept,
    extension,
    identified,
    narrative,
    quantity,
)
from gateway.record import sentences
from gateway.record.findings import as_tested
from gateway.record.identity import stable_id
from gateway.record.results import Version
from ml.clinical.exams import Eye
from ml.clinical.grids import Pattern
from ml.results import Assessment, Flag, Interval, Level, Measured, Model, PointIntervals, Region

# HL7's scale has no word for "too few tests to say".
LEVEL_SYSTEMS = dict.fromkeys(Level, f"{HL7}/risk-probability") | {
    Level.INDETERMINATE: f"{SYSTEMS}/risk-level"
}
PERCENT_DECIMALS = 4


_WITHDRAWN = (
    "Withdrawn: the record was merged into another, "
    "or this eye's exams were all withdrawn or could not be assessed."
)
_SWITCHED_OFF = "This model's results are no longer sent to this server."
_PRELIMINARY = "Preliminary: these predictions have not been validated on real pairs of 24-2 and 10-2 tests."


def _our_exam(observation_id: str) -> Json:
    return {"reference": f"Observation/{observation_id}"}


class View(NamedTuple):
    """What differs between Isopter's own API and the hospital's server."""

    subject: Json
    exam: Callable[[str], Json] = _our_exam  # an Observation's id -> a reference to it
    models: frozenset[Model] = frozenset(Model)  # of the others, nothing may show


def device_id(bundle: str) -> str:
    return f"models-{bundle if re.fullmatch('[A-Za-z0-9.-]{1,57}', bundle) else stable_id(bundle)}"


def percent(probability: float) -> float:
    return round(100 * probability, PERCENT_DECIMALS)


def risk_assessment(version: Version, model: Model, view: View) -> Json:
    result, found = version.result, version.result.assessment
    title = f"{model.spec.title}, {found.eye.side} eye"
    resource: Json = identified("RiskAssessment", f"{version.eye_id}-{model}", "eye-risk-assessment") | {
        "extension": [extension("eye", valueCode=found.eye)],
        "status": "final",
        "method": concept(f"{SYSTEMS}/model", model, model.spec.title),
        "code": {"text": title},
        "subject": view.subject,
        "occurrenceDateTime": found.last_test,
        "performer": {"reference": f"Device/{device_id(found.bundle)}"},
    }
    resource["meta"]["security"] = [AI_ASSERTED]
    if result.withdrawn or model not in view.models:
        # No numbers are left for a client that overlooks the status.
        status, why = ("entered-in-error", _WITHDRAWN) if result.withdrawn else ("cancelled", _SWITCHED_OFF)
        return resource | {"status": status, "text": narrative(title, why), "note": [{"text": why}]}

    flags = found.flags_of(view.models)
    prediction = _prediction(found, model)
    notes = [flag.text for flag in flags]
    conclusion = [prediction["rationale"]]
    if priority := found.priority_of(view.models):
        resource["extension"].append(extension("priority", valueCode=priority))
        notes.insert(0, sentences.advice(priority))
    elif found.priority is None:
        notes.insert(0, sentences.UNPRIORITISED)
    lead = len(notes) - len(flags)
    if model is Model.PROGRESSION:
        resource["extension"] += _progression(found)
    if model is Model.CENTRAL_FIELD and (central := found.central_field):
        points = _points(central.sensitivity, Pattern.P10_2, found.eye)
        resource["extension"].append(extension("central-field", extension=points))
        if central.order_test:
            resource["mitigation"] = "Consider a real 10-2 test."
    if found.is_preliminary(model):
        resource["status"] = "preliminary"
        notes.append(_PRELIMINARY)
    # The summary, the drivers and the next test draw on every model.
    if model.spec.about_worsening and len(view.models) == len(Model):
        conclusion.insert(0, found.summary)
        resource["extension"] += [extension("driver", valueString=driver) for driver in found.drivers]
        if due := found.next_test:
            resource["extension"].append(extension("next-test", valueDate=due))
            resource["mitigation"] = f"Next visual field by {due}."
    resource["extension"] += _qualifiers(version, flags, view)
    resource["basis"] = [view.exam(exam) for exam in result.basis]
    resource["prediction"] = [prediction]
    resource["text"] = narrative(title, *notes[:lead], *conclusion, items=notes[lead:])
    if notes:
        resource["note"] = [{"text": note} for note in notes]
    return resource


def _prediction(found: Assessment, model: Model) -> Json:
    spec, risk = model.spec, found.risk(model)
    level = risk.level if risk else Level.INDETERMINATE
    prediction: Json = {
        "extension": [extension("threshold", valueQuantity=quantity(*spec.threshold))],
        "outcome": concept(f"{SYSTEMS}/outcome", model, spec.event),
        "qualitativeRisk": concept(LEVEL_SYSTEMS[level], level),
        "whenPeriod": {"start": found.last_test, "end": found.last_test},
    }
    if risk is None:
        return prediction | {"rationale": found.absent.get(model, "This model's inputs are absent.")}
    chance = (
        "under 1%"
        if risk.probability < 0.01
        else "over 99%"
        if risk.probability > 0.99
        else f"{risk.probability:.0%}"
    )
    rationale = f"{level.capitalize()} risk: the chance is {chance} that {spec.event}."
    if model is Model.PROGRESSION and (figures := sentences.figures(found)):
        rationale += f" {figures}"
    return prediction | {"probabilityDecimal": percent(risk.probability), "rationale": rationale}


def _progression(found: Assessment) -> list[Json]:
    estimates = (
        ("md", found.md, "dB"),
        ("md-rate", found.md_rate, "dB/a"),
        ("overall-md-rate", found.overall_md_rate, "dB/a"),
        ("recent-md-rate", found.recent_md_rate, "dB/a"),
        ("vfi-rate", found.vfi_rate, "%/a"),
    )
    parts = [extension(name, extension=_interval(value, unit)) for name, value, unit in estimates if value]
    if found.measured:
        parts.append(extension("measured", extension=_measured(found.measured)))
    if central := found.ten_two:
        verdict = [
            {"url": "tests", "valueInteger": central.tests},
            {"url": "percent", "valueDecimal": percent(central.progression.probability)},
        ]
        own = [*_measured(central.measured), *_interval(central.md_rate, "dB/a"), *verdict]
        parts.append(extension("ten-two-trend", extension=own))
    if found.pattern:
        scale = [
            {"url": "pattern", "valueString": found.pattern},
            {"url": "device-md", "valueBoolean": found.device_md},
            {"url": "last-field", "valueDate": found.last_field or found.last_test},
        ]
        if found.last_points:
            scale.append({"url": "last-points", "valueDate": found.last_points})
        parts.append(extension("trend", extension=scale))
    for sector, rate in (found.sector_rates or {}).items():
        named = {"url": "sector", "valueCode": sector}
        parts.append(extension("sector-rate", extension=[named, *_interval(rate, "dB/a")]))
    if found.point_rates:
        rates = _points(found.point_rates, Pattern.P24_2, found.eye)
        if found.worsening_points:
            places = _places(Pattern.P24_2, found.eye).split()
            rates.append(
                {"url": "worsening", "valueString": " ".join(places[p] for p in found.worsening_points)}
            )
        parts.append(extension("point-rates", extension=rates))
    parts += [extension("oct-region", extension=_region(region)) for region in found.structure]
    for forecast in found.forecast:
        years = {"url": "years", "valueDecimal": forecast.years}
        parts.append(extension("forecast-md", extension=[years, *_interval(forecast.md, "dB")]))
        if forecast.sensitivity:
            points = _points(forecast.sensitivity, Pattern.P24_2, found.eye)
            parts.append(extension("forecast-field", extension=[years, *points]))
    for milestone in found.milestones:
        reached = [
            {"url": "years", "valueDecimal": milestone.years},
            {"url": "md", "valueDecimal": milestone.md},
            {"url": "percent", "valueDecimal": percent(milestone.probability)},
            *([{"url": "passed", "valueBoolean": True}] if milestone.passed else []),
        ]
        parts.append(extension("milestone", extension=reached))
    return parts


def _qualifiers(version: Version, flags: list[Flag], view: View) -> list[Json]:
    found = version.result.assessment
    parts = [extension("fields-used", valueInteger=found.fields_used)]
    for left_out in found.left_out:
        exams = [exam for exam in version.result.basis if exam.endswith(f"-{left_out.exam}")]
        why = [{"url": "date", "valueDate": left_out.day}, {"url": "reason", "valueString": left_out.reason}]
        which = [{"url": "exam", "valueReference": view.exam(exam)} for exam in exams[:1]]
        parts.append(extension("left-out", extension=which + why))
    for flag in flags:
        said: list[Json] = [
            {"url": "code", "valueCoding": {"system": f"{SYSTEMS}/flag", "code": flag.code}},
            {"url": "text", "valueString": flag.text},
            {"url": "needs-review", "valueBoolean": flag.opens_task},
        ]
        if found.priority and flag.priority:
            said.append({"url": "priority", "valueCode": flag.priority})
        parts.append(extension("flag", extension=said))
    return parts


def _region(region: Region) -> list[Json]:
    parts: list[Json] = [
        {"url": "measure", "valueString": region.measure},
        {"url": "thickness", "valueQuantity": quantity(region.thickness_um, "um")},
        {"url": "date", "valueDate": region.date},
        {"url": "scans", "valueInteger": region.scans},
        {"url": "verdict", "valueString": region.verdict},
        *(_interval(region.rate, "um/a") if region.rate else []),
    ]
    if normal := region.normal:
        ends = {"low": quantity(normal.low, "um"), "high": quantity(normal.high, "um")}
        parts += [
            {"url": "normal", "valueRange": ends},
            {"url": "normal-source", "valueString": normal.source},
        ]
    if region.field:
        parts.append({"url": "field", "valueString": region.field})
    return parts


def _measured(measured: Measured) -> list[Json]:
    parts: list[Json] = [
        {"url": "md", "valueQuantity": quantity(measured.md, "dB")},
        {"url": "date", "valueDate": measured.date},
    ]
    if measured.md_slope:
        slope, interval = _interval(measured.md_slope, "dB/a")
        parts += [slope | {"url": "slope"}, interval | {"url": "slope-interval"}]
    if measured.note:
        parts.append({"url": "note", "valueString": measured.note})
    return parts


def _interval(value: Interval, unit: str) -> list[Json]:
    ends = {"low": quantity(value.low, unit), "high": quantity(value.high, unit)}
    return [
        {"url": "estimate", "valueQuantity": quantity(value.estimate, unit)},
        {"url": "interval", "valueRange": ends},
    ]


def _points(points: PointIntervals, pattern: Pattern, eye: Eye) -> list[Json]:
    # An extension for each point would make a result of 200 KB.
    return [
        {"url": "places", "valueString": _places(pattern, eye)},
        {"url": "estimate", "valueString": _numbers(points.estimate)},
        {"url": "low", "valueString": _numbers(points.low)},
        {"url": "high", "valueString": _numbers(points.high)},
    ]


def _numbers(values: list[float | None]) -> str:
    return msgspec.json.encode(values)[1:-1].replace(b",", b" ").replace(b"null", b"NaN").decode()


@cache
def _places(pattern: Pattern, eye: Eye) -> str:
    return " ".join(f"{x},{y}" for x, y in as_tested(pattern, eye))
