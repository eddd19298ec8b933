"""Writes fhir_profiles/ from the code's own enums and tables: python -m scripts.write_profiles"""

import json
import tempfile
from datetime import date
from pathlib import Path

import fhir_profiles
from gateway.formats.fhir.terms import DEFINITIONS, HL7, SYSTEMS, UCUM
from gateway.terminology import codes
from ml.clinical.exams import MEASURES, SECTORS, Eye
from ml.results import FlagCode, Level, Model, Priority

FOLDER = Path(fhir_profiles.__file__).parent
VALUE_SETS = f"{fhir_profiles.CANONICAL}/ValueSet"
CORE = "http://hl7.org/fhir/StructureDefinition"


def _head(kind, id, description):
    return {
        "resourceType": kind,
        "id": id,
        "url": f"{fhir_profiles.CANONICAL}/{kind}/{id}",
        "version": "1",
        "name": "Isopter" + id.title().replace("-", ""),
        "status": "active",
        "experimental": False,
        "publisher": "Isopter",
        "description": description,
    }


def code_system(id, description, displays):
    concepts = [{"code": str(code), "display": display} for code, display in displays.items()]
    rules = {"caseSensitive": True, "content": "complete", "concept": concepts}
    return _head("CodeSystem", id, description) | rules


def value_set(id, description, listed=None):
    """All of our code system of that name, or the listed (system, code) pairs."""
    include = [{"system": f"{SYSTEMS}/{id}"}]
    if listed is not None:
        include = [
            {"system": system, "concept": [{"code": str(code)} for s, code in listed if s == system]}
            for system in dict.fromkeys(system for system, _ in listed)
        ]
    return _head("ValueSet", id, description) | {"compose": {"include": include}}


def _written(table):
    first = dict.fromkeys(codes.code_for(table, meaning) for meaning in table.values())
    return [(codes.URIS[code.system], code.code) for code in first]


def terminology():
    own = {
        codes.EYE: "Eye",
        codes.PATTERN: "Test pattern",
        codes.STRATEGY: "Test strategy",
        **{
            code: f"{layer.capitalize().replace('_', ' ')} at a point" for code, layer in codes.LAYERS.items()
        },
        **{code: f"Pattern {pattern}" for code, pattern in codes.PATTERNS.items()},
        **{code: str(strategy) for code, strategy in codes.STRATEGIES.items()},
        **{code: f"{kind.capitalize()} measurements" for code, kind in codes.STUDIES.items()},
        **{code: MEASURES[name].label for code, (name, _) in codes.MEASURE_CODES.items()},
    }
    flags = {flag: flag.spec.label for flag in FlagCode}
    outcomes = {model: model.spec.event_name for model in Model}
    bound = [
        ("eye", "Which eye.", {eye: f"{eye.side.capitalize()} eye" for eye in Eye}),
        ("model", "Isopter's models.", {model: model.spec.title for model in Model}),
        ("outcome", "What each model's probability is of.", outcomes),
        (
            "priority",
            "What an eye, or one finding, calls for. Most pressing first.",
            {p: p.capitalize() for p in Priority},
        ),
        ("flag", "Review flags, most pressing first.", flags),
        (
            "sector",
            "Garway-Heath sectors, named by their place at the disc.",
            {s: s.capitalize() for s in SECTORS},
        ),
    ]
    for id, description, displays in bound:
        yield code_system(id, description, displays)
        yield value_set(id, description)
    exam = {code.code: display for code, display in own.items() if code.system == codes.OURS}
    yield code_system("exam", "Parts of an exam. HL7 v2 messages call this system 99ISO.", exam)
    yield code_system("origin", "Who wrote a resource.", {"isopter": "Written by Isopter"})
    yield code_system("device-type", "Kinds of Device.", {"model-bundle": "Machine-learning models"})
    steps = {"review": "Review a flagged result", "agreed": "Agreed", "disagreed": "Disagreed"}
    yield code_system("task", "A clinician's review, and its verdict.", steps)
    unknown = {Level.INDETERMINATE: "The tests are too few, or too doubtful, to call the risk low"}
    yield code_system("risk-level", "The level that HL7's scale of risk lacks.", unknown)
    levels = [
        (f"{SYSTEMS}/risk-level" if one in unknown else f"{HL7}/risk-probability", one) for one in Level
    ]
    yield value_set("risk-level", "A risk in a word.", levels)
    yield value_set("study", "Kinds of exam.", _written(codes.STUDIES))
    yield value_set("eye-site", "The right and the left eye.", _written(codes.EYES))
    yield value_set("strategy", "Perimetry strategies.", _written(codes.STRATEGIES))


def element(id, low=None, high=None, short=None, binding=None, **more):
    path = ".".join(step.partition(":")[0] for step in id.split("."))
    named = {"sliceName": id.rpartition(":")[2]} if ":" in id.rpartition(".")[2] else {}
    said = {"short": short, "min": low, "max": high and str(high)}
    bound = {"binding": {"strength": "required", "valueSet": f"{VALUE_SETS}/{binding}"}} if binding else {}
    return {"id": id, "path": path} | named | {k: v for k, v in said.items() if v is not None} | more | bound


def _structure(id, kind, description, elements, **more):
    return _head("StructureDefinition", id, description) | {
        "fhirVersion": "4.0.1",
        "kind": "complex-type" if kind == "Extension" else "resource",
        "abstract": False,
        **more,
        "type": kind,
        "baseDefinition": f"{CORE}/{kind}",
        "derivation": "constraint",
        "differential": {"element": elements},
    }


def part(name, type, short, low=1, binding=None, unit=None):
    at = f"Extension.extension:{name}"
    fixed = {"patternQuantity": {"system": UCUM, "code": unit}} if unit else {}
    return [
        element(at, low, 1, short),
        element(f"{at}.url", fixedUri=name),
        element(f"{at}.value[x]", 1, 1, type=[{"code": type}], binding=binding, **fixed),
    ]


def extension(id, description, value, on=("RiskAssessment",), binding=None):
    """`value` is the name of a type, or a list of parts."""
    url = element("Extension.url", fixedUri=f"{DEFINITIONS}/{id}")
    if isinstance(value, str):
        held = element("Extension.value[x]", 1, 1, type=[{"code": value}], binding=binding)
        elements = [element("Extension.extension", 0, "0"), url, held]
    else:
        elements = [*(one for listed in value for one in listed), url, element("Extension.value[x]", 0, "0")]
    context = [{"type": "element", "expression": path} for path in on]
    return _structure(id, "Extension", description, [element("Extension"), *elements], context=context)


def _interval(unit):
    return [
        part("estimate", "Quantity", "The estimate", unit=unit),
        part("interval", "Range", "Its 90% interval"),
    ]


_YEARS = part("years", "decimal", "Years after the last field in the trend")
_POINTS = [
    part("places", "string", "Each point's x,y in degrees as tested, with spaces between points"),
    part("estimate", "string", "A number for each place, with spaces between; NaN at the blind spot"),
    part("low", "string", "The low ends of the 90% intervals"),
    part("high", "string", "The high ends of the 90% intervals"),
]
_MEASURED = [
    part("md", "Quantity", "The newest MD, as measured", unit="dB"),
    part("date", "date", "Its date"),
    part("slope", "Quantity", "The slope of MD by plain regression, from three tests on", low=0, unit="dB/a"),
    part("slope-interval", "Range", "The slope's 90% interval", low=0),
    part("note", "string", "Why the modelled figures differ", low=0),
]
# The extensions of a RiskAssessment, after its eye and priority: how many, what each is, and its value.
_RESULT = {
    "measured": (1, "What the printouts show, with no model between.", _MEASURED),
    "ten-two-trend": (
        1,
        "The measured 10-2s, with their true rate and their own chance of progression.",
        [
            *_MEASURED,
            *_interval("dB/a"),
            part("tests", "integer", "How many 10-2s it rests on"),
            part("percent", "decimal", "The chance of progression, 0 to 100"),
        ],
    ),
    "md": (1, "True MD at the last field.", _interval("dB")),
    "md-rate": (1, "The true rate of MD: the recent one, once loss has sped up.", _interval("dB/a")),
    "overall-md-rate": (
        1,
        "The true rate of MD over the whole trend, once loss has sped up.",
        _interval("dB/a"),
    ),
    "recent-md-rate": (1, "The true rate of MD, lately.", _interval("dB/a")),
    "vfi-rate": (1, "The true rate of the VFI.", _interval("%/a")),
    "trend": (
        1,
        "What MD and its rates and forecasts follow.",
        [
            part("pattern", "string", "The scale: 24-2, 10-2 or G1"),
            part("device-md", "boolean", "The device's own MD, and not one computed from points"),
            part("last-field", "date", "The newest field in the trend"),
            part("last-points", "date", "The newest with points, which results at points date from", low=0),
        ],
    ),
    "sector-rate": (
        "*",
        "The true rate of the points that one sector of the disc serves.",
        [part("sector", "code", "The sector", binding="sector"), *_interval("dB/a")],
    ),
    "point-rates": (
        1,
        "The true rate of each point of the 24-2, in dB a year.",
        [*_POINTS, part("worsening", "string", "The places whose own loss is sure", low=0)],
    ),
    "oct-region": (
        "*",
        "One thickness on the OCT, against its norm, against ageing and against the field.",
        [
            part("measure", "string", "Its column in Isopter's tables, such as rnfl_inferior"),
            part("thickness", "Quantity", "On the newest usable scan", unit="um"),
            part("date", "date", "That scan's date"),
            part("scans", "integer", "How many scans it rests on"),
            part("verdict", "string", "Whether it is thinning, in words"),
            part("estimate", "Quantity", "Its rate, ageing included", low=0, unit="um/a"),
            part("interval", "Range", "The rate's 90% interval", low=0),
            part("normal", "Range", "The 5th to 95th percentile of a published sample", low=0),
            part("normal-source", "string", "That sample", low=0),
            part("field", "string", "How it compares with the field that it serves, in words", low=0),
        ],
    ),
    "forecast-md": ("*", "The MD that a later test would measure.", [_YEARS, *_interval("dB")]),
    "forecast-field": ("*", "The sensitivities that a later 24-2 would measure, in dB.", [_YEARS, *_POINTS]),
    "milestone": (
        "*",
        "The chance that true MD reaches a level.",
        [
            _YEARS,
            part("md", "decimal", "The level, in dB"),
            part("percent", "decimal", "The chance, 0 to 100"),
            part("passed", "boolean", "True where MD is at that level already", low=0),
        ],
    ),
    "central-field": (1, "The predicted sensitivities of a 10-2, in dB. They were not measured.", _POINTS),
    "driver": ("*", "Something that drove the result, in a clinician's words.", "string"),
    "next-test": (1, "When the next visual field is due.", "date"),
    "fields-used": (1, "How many fields the trend rests on.", "integer"),
    "left-out": (
        "*",
        "An exam in the basis that was not used.",
        [
            part("exam", "Reference", "The exam", low=0),
            part("date", "date", "Its date"),
            part("reason", "string", "Why it was left out"),
        ],
    ),
    "flag": (
        "*",
        "A review flag. Its text is repeated in a note.",
        [
            part("code", "Coding", "The flag", binding="flag"),
            part("text", "string", "What was seen, and what to do"),
            part("needs-review", "boolean", "Whether it puts the eye on a clinician's list"),
            part("priority", "code", "What this finding calls for", low=0, binding="priority"),
        ],
    ),
}


def extensions():
    yield extension("eye", "Which eye.", "code", ("RiskAssessment", "Task"), "eye")
    yield extension("priority", "What the eye calls for.", "code", ("RiskAssessment", "Task"), "priority")
    for id, (_, description, value) in _RESULT.items():
        yield extension(id, description, value)
    yield extension(
        "threshold", "The limit that defines the outcome.", "Quantity", ["RiskAssessment.prediction"]
    )
    yield extension("result-number", "The eye's results count up from 1.", "positiveInt", ["Provenance"])
    place = [part("x", "decimal", "Degrees to the right"), part("y", "decimal", "Degrees up")]
    where = "A point's place as tested. A left eye is not mirrored: its blind spot is at x = -15."
    yield extension("point", where, place, ["Observation.component"])


def _uses(path, name, low, high):
    profile = [{"code": "Extension", "profile": [f"{DEFINITIONS}/{name}"]}]
    return element(f"{path}.extension:{name}", low, high, type=profile)


def _refers(path, kind, low=1, high=1):
    return element(path, low, high, type=[{"code": "Reference", "targetProfile": [f"{CORE}/{kind}"]}])


def _rule(key, human, expression):
    return {"key": key, "severity": "error", "human": human, "expression": expression}


def profiles():
    stands = _rule(
        "iso-1",
        "A result that stands has one prediction and its exams; a withdrawn or cancelled one has neither",
        "iif(status = 'entered-in-error' or status = 'cancelled', "
        "prediction.empty() and basis.empty(), prediction.exists() and basis.exists())",
    )
    explained = _rule(
        "iso-2",
        "A prediction with no probability is indeterminate",
        "prediction.all(probability.exists() or qualitativeRisk.coding.code = 'indeterminate')",
    )
    risk = "RiskAssessment"
    yield _structure(
        "eye-risk-assessment",
        risk,
        "One model's result for one eye.",
        [
            element(risk, constraint=[stands, explained]),
            _uses(risk, "eye", 1, 1),
            _uses(risk, "priority", 0, 1),
            *(_uses(risk, name, 0, most) for name, (most, *_) in _RESULT.items()),
            element(f"{risk}.identifier", 1),
            element(f"{risk}.method", 1, binding="model"),
            _refers(f"{risk}.subject", "Patient"),
            element(
                f"{risk}.occurrence[x]",
                1,
                short="The date of the newest exam used",
                type=[{"code": "dateTime"}],
            ),
            _refers(f"{risk}.performer", "Device"),
            _refers(f"{risk}.basis", "Observation", 0, "*"),
            element(f"{risk}.prediction", 0, 1),
            _uses(f"{risk}.prediction", "threshold", 1, 1),
            element(f"{risk}.prediction.outcome", 1, binding="outcome"),
            element(f"{risk}.prediction.probability[x]", short="In percent", type=[{"code": "decimal"}]),
            element(f"{risk}.prediction.qualitativeRisk", 1, binding="risk-level"),
            element(f"{risk}.prediction.when[x]", 1, type=[{"code": "Period"}]),
            element(f"{risk}.prediction.rationale", 1),
        ],
    )
    pointed = f"system = '{codes.URIS[codes.OURS]}' and (code = 'SENS' or code = 'TD')"
    placed = _rule(
        "iso-3",
        "A sensitivity or total deviation says where its point is",
        f"component.where(code.coding.where({pointed}).exists())"
        f".all(extension.where(url = '{DEFINITIONS}/point').exists())",
    )
    yield _structure(
        "eye-exam",
        "Observation",
        "One exam of one eye, with a component for its pattern, each measure and each point.",
        [
            element("Observation", constraint=[placed]),
            element("Observation.code")
            | {"binding": {"strength": "extensible", "valueSet": f"{VALUE_SETS}/study"}},
            _refers("Observation.subject", "Patient"),
            element("Observation.effective[x]", 1, type=[{"code": "dateTime"}]),
            element("Observation.value[x]", 0, "0"),
            element("Observation.bodySite", 1, binding="eye-site"),
            element("Observation.method", binding="strategy"),
            element("Observation.component", 1),
            _uses("Observation.component", "point", 0, 1),
        ],
    )
    yield _structure(
        "model-bundle",
        "Device",
        "One version of Isopter's models.",
        [element("Device"), *(element(f"Device.{name}", 1) for name in ("deviceName", "type", "version"))],
    )
    yield _structure(
        "result-provenance",
        "Provenance",
        "Which models made an eye's results, when, and from which exams.",
        [
            element("Provenance"),
            _uses("Provenance", "result-number", 1, 1),
            _refers("Provenance.target", risk, 1, "*"),
            element("Provenance.reason", 1),
        ],
    )
    yield _structure(
        "review-task",
        "Task",
        "A clinician's review of a flagged result, or the booking of a repeat test.",
        [
            element("Task"),
            _uses("Task", "eye", 1, 1),
            _uses("Task", "priority", 0, 1),
            element("Task.intent", fixedCode="order"),
            element("Task.description", 1),
            _refers("Task.focus", risk),
            _refers("Task.for", "Patient"),
            element("Task.reasonCode", binding="flag"),
        ],
    )


def definitions():
    return {
        f"{one['resourceType']}-{one['id']}.json": one for one in (*terminology(), *extensions(), *profiles())
    }


def examples():
    """A simulated eye that needs a review, as the API serves it."""
    from gateway.record.identity import PatientId
    from gateway.settings import Settings
    from gateway.store.database import Database
    from ml.simulate.patients import Story
    from tests.fhir.clinic import Clinic, found, reports

    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(data_dir=Path(folder))
        clinic = Clinic(Database.open(settings), settings)
        clinic.tell(*reports(PatientId("HOSPITAL", "100234"), Story.HOMONYMOUS, date.today()))
        http = clinic.http()
        task = found(http, "/fhir/Task")[0]
        eye = f"eye={task['extension'][0]['valueCode']}"
        made = {
            f"RiskAssessment-{r['method']['coding'][0]['code']}": r
            for r in found(http, f"/fhir/RiskAssessment?{eye}")
        }
        for name, query in {
            "Observation-field": f"Observation?{eye}&code=28629-4",
            "Patient": "Patient",
            "Device": "Device",
            "Provenance": f"Provenance?{eye}",
        }.items():
            made[name] = found(http, f"/fhir/{query}")[-1]
    return {f"examples/{name}.json": resource for name, resource in (made | {"Task": task}).items()}


if __name__ == "__main__":
    written = definitions() | examples()
    for stale in FOLDER.rglob("*.json"):
        stale.unlink()
    (FOLDER / "examples").mkdir(exist_ok=True)
    for name, resource in written.items():
        (FOLDER / name).write_text(json.dumps(resource, indent=2) + "\n")
