import json
from datetime import date

import msgspec
import pytest

from gateway.formats.fhir.observation import observation
from gateway.formats.fhir.risk_assessment import View, risk_assessment
from gateway.record.facts import ExamReport, Merge, Status
from gateway.record.results import Version, eye_id
from gateway.settings import Settings
from gateway.store import record
from gateway.store.database import Database
from ml.clinical.exams import MEASURES, Exam, Eye, Strategy
from ml.clinical.grids import GRIDS, Pattern
from ml.results import Assessment, Model
from ml.simulate.patients import Story
from scripts.write_profiles import FOLDER, definitions
from tests.fhir.clinic import Clinic, found, someone
from tests.support.facts import at, review

SUBJECT = {"reference": "Patient/p1"}


@pytest.fixture(scope="module")
def varied(tmp_path_factory):
    """Every story, an eye with no field, a reviewed eye and a merged record."""
    settings = Settings(data_dir=tmp_path_factory.mktemp("varied"))
    clinic = Clinic(Database.open(settings), settings)
    who = {story: clinic.admit(story, family="<Sample> & Müller") for story in Story}
    pressure = Exam(Eye.OS, date(2024, 1, 2), values={"iop": 21.0})
    clinic.tell(ExamReport(patient=someone(), key="IOP", exam=pressure))
    clinic.tell(Merge(patient=clinic.admit(Story.RAPID), into=who[Story.STABLE]))
    for eye in Eye:
        seen = clinic.result(eye_id(who[Story.RAPID].id, eye)).result
        record.decide(clinic.db, review(seen, agrees=eye is Eye.OD, note="Seen <today>"))
    clinic.assess()
    yield clinic
    clinic.db.close()


def shape(value):
    """What a resource is made of, whatever its numbers and words."""
    if isinstance(value, dict):
        kept = ("url", "code", "status", "system")
        return frozenset((k, v if k in kept and isinstance(v, str) else shape(v)) for k, v in value.items())
    return frozenset(map(shape, value)) if isinstance(value, list) else None


def test_the_committed_definitions_are_in_step_with_the_code():
    committed = {path.name: json.loads(path.read_text()) for path in FOLDER.glob("*.json")}
    assert committed == json.loads(json.dumps(definitions())), "run python -m scripts.write_profiles"


def test_every_part_of_an_assessment_shows_in_some_risk_assessment(varied):
    ids = [
        r["id"].removesuffix("-progression")
        for r in found(varied.http(), "/fhir/RiskAssessment?method=progression")
    ]
    versions = [varied.result(id) for id in ids]
    blank = {field.name: field.default for field in msgspec.structs.fields(Assessment)}
    blank |= {
        "eye": Eye.OD,
        "bundle": "x",
        "last_test": date.min,
        "fields_used": 0,
        "summary": "",
        "absent": {},
    }
    blank["last_field"] = date.min
    blank |= {name: [] for name, value in blank.items() if value is msgspec.NODEFAULT}

    def shown(version, **changes):
        assessment = msgspec.structs.replace(version.result.assessment, **changes)
        result = msgspec.structs.replace(version.result, assessment=assessment)
        changed = Version(version.eye_id, 1, version.created, result)
        return [risk_assessment(changed, model, View(SUBJECT)) for model in Model]

    assert not [name for name in blank if all(shown(v) == shown(v, **{name: blank[name]}) for v in versions)]


@pytest.mark.parametrize("kind", ["RiskAssessment", "Observation", "Patient", "Device", "Task", "Provenance"])
def test_hapi_finds_no_error_in_what_the_api_serves(varied, validator, kind):
    distinct = {shape(resource): resource for resource in found(varied.http(), f"/fhir/{kind}")}
    assert distinct
    assert not [error for resource in distinct.values() for error in validator.errors(resource)]


@pytest.mark.parametrize(
    "url",
    [
        "metadata",
        "RiskAssessment?_count=2&_include=RiskAssessment:patient&_include=RiskAssessment:performer",
        "RiskAssessment?patient=nobody",
        "RiskAssessment/_history?_count=2",
        "RiskAssessment?colour=blue",
        "Task/nothing",
    ],
)
def test_hapi_finds_no_error_in_bundles_outcomes_or_the_capability_statement(varied, validator, url):
    assert validator.errors(varied.http().get(f"/fhir/{url}").json()) == []


def test_hapi_finds_no_error_in_any_measure_pattern_or_strategy(validator):
    every = {name: measure.low for name, measure in MEASURES.items()}
    exams = [Exam(eye, date(2024, 1, 2), at(0), every, Pattern.P24_2, device="HFA3") for eye in Eye]
    exams += [Exam(Eye.OD, date(2024, 1, 2), None, {"md": -1.0}, Pattern.P24_2, strategy=s) for s in Strategy]
    for pattern, grid in GRIDS.items():
        points = (-1.0, 27.5, *[None] * (len(grid) - 2))
        exams.append(Exam(Eye.OS, date(2024, 1, 2), None, {}, pattern, points, points))
    made = [observation("p1-a", exam, Status.CORRECTED, SUBJECT) for exam in exams]
    assert not [error for resource in made for error in validator.errors(resource)]


def test_hapi_finds_no_error_in_the_terminology_or_the_examples(validator):
    # HAPI cannot validate a StructureDefinition offline, though it builds a snapshot of each that it uses.
    paths = [path for path in FOLDER.rglob("*.json") if not path.name.startswith("StructureDefinition")]
    errors = {path.name: validator.errors(json.loads(path.read_text())) for path in paths}
    assert "Task.json" in errors
    assert not {name: found for name, found in errors.items() if found}


@pytest.mark.parametrize(
    ("example", "right", "wrong"),
    [
        ("RiskAssessment-progression", '"valueCode": "O', '"valueCode": "X'),
        ("RiskAssessment-progression", "StructureDefinition/md-rate", "StructureDefinition/rate"),
        ("RiskAssessment-progression", '"code": "dB/a"', '"code": "dB"'),
        ("RiskAssessment-progression", '"status": "final"', '"status": "entered-in-error"'),
        ("RiskAssessment-progression", '"code": "progression"', '"code": "regression"'),
        ("Observation-field", '"url": "x"', '"url": "z"'),
        ("Observation-field", '"bodySite"', '"dataAbsentReason"'),
    ],
)
def test_the_profiles_catch_a_spoilt_resource(validator, example, right, wrong):
    text = (FOLDER / "examples" / f"{example}.json").read_text()
    assert validator.errors(json.loads(text.replace(right, wrong)))
