"""One set of exams gives the same assessments by every route, and by all of them at once."""

import csv
import json
from datetime import UTC, datetime, time

import openpyxl
import pytest
from msgspec.structs import asdict, replace
from typer.testing import CliRunner

import isopter
from gateway.formats.fhir.observation import observation
from gateway.record.facts import Status
from gateway.record.identity import PatientId
from gateway.record.results import eye_id
from gateway.settings import Settings
from gateway.store import results
from gateway.store.database import Database
from isopter.cli import app
from ml.clinical.exams import Eye, Strategy
from tests.support import fhir_input
from tests.support.dialects import DIALECTS, MAPPINGS
from tests.support.gateway import Gateway
from tests.support.opv import encoded, opv
from tests.support.orus import PERSON, fields, orus
from workers.assess import Assessor

PATIENT = PatientId("HOSPITAL", "100234")
SETTINGS = {
    "mappings_dir": str(MAPPINGS),
    "default_authority": "HOSPITAL",
    "authorities": json.dumps({"HOSPITAL": fhir_input.MRN}),
}
EXAMS = [
    replace(
        exam,
        time=datetime.combine(exam.day, time(15, 40), UTC),
        values={"md": -1.25 + rate * visit / 2, "psd": 2.5, "false_positive_pct": 3.0, "duration_s": 330.0},
        sensitivity=(-1.0, *exam.sensitivity[1:]),
        strategy=Strategy.SITA_STANDARD,
    )
    for eye, rate in ((Eye.OD, -0.25), (Eye.OS, -2))
    for visit, exam in enumerate(fields(6, eye, rate))
]


def rows():
    yield ["patient_id", "eye", "date", "birth_date", "sex", "strategy", *EXAMS[0].values] + [
        f"s{number}" for number in range(1, 55)
    ]
    for exam in EXAMS:
        details = [exam.eye.value, exam.time.isoformat(), PERSON.birth_date, "F", exam.strategy.value]
        yield [PATIENT.number, *details, *exam.values.values(), *exam.sensitivity]


def fhir_resources():
    yield fhir_input.patient(id="p", birthDate=str(PERSON.birth_date), gender="female")
    for number, exam in enumerate(EXAMS):
        resource = observation(f"field-{number}", exam, Status.FINAL, fhir_input.mrn())
        resource["component"] = json.loads(bytes(resource["component"]))
        # Without the marks by which Isopter knows its own copies.
        yield {name: value for name, value in resource.items() if name not in ("meta", "identifier")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    (folder / "own.hl7").write_bytes(b"".join(orus(PATIENT, EXAMS)))
    for name, write in DIALECTS.items():
        sent = [write([exam], PATIENT.number, PERSON.birth_date, str(n)) for n, exam in enumerate(EXAMS)]
        (folder / f"{name}.hl7").write_bytes(b"".join(sent))
    (folder / "bundle.json").write_text(json.dumps(fhir_input.bundle(*fhir_resources())))
    (folder / "export.ndjson").write_text("\n".join(map(json.dumps, fhir_resources())))
    (folder / "dicom").mkdir()
    for number, exam in enumerate(EXAMS):
        (folder / f"dicom/{number}.dcm").write_bytes(encoded(opv(exam, born=f"{PERSON.birth_date:%Y%m%d}")))
    with (folder / "table.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows())
    workbook = openpyxl.Workbook()
    for row in rows():
        workbook.active.append(row)
    workbook.save(folder / "table.xlsx")
    return folder


@pytest.fixture(scope="module")
def configured():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SETTINGS.items():
            patch.setenv(f"ISOPTER_{name.upper()}", value)
        yield


@pytest.fixture(scope="module")
def expected(folder, configured):
    found = isopter.assess(folder / "own.hl7")
    assert [eye.fields_used for eye in found] == [6, 6]
    assert found[1].md_rate.estimate < found[0].md_rate.estimate
    return found


@pytest.mark.parametrize(
    "route",
    [
        *(f"{name}.hl7" for name in DIALECTS),
        "bundle.json",
        "export.ndjson",
        "dicom",
        "table.csv",
        "table.xlsx",
    ],
)
def test_every_route_gives_the_same_assessments(folder, expected, route):
    assert isopter.assess(folder / route) == expected


def test_the_same_exams_by_every_route_count_once(folder, expected):
    assert isopter.assess(folder) == expected


def test_the_gateway_gives_what_assess_gives(folder, expected, tmp_path):
    with Gateway(tmp_path, "--no-worker", **SETTINGS) as gateway:
        gateway.send(*orus(PATIENT, EXAMS[::2]))
        assert CliRunner().invoke(app, ["import", str(folder)], env=gateway.env).exit_code == 0
    db = Database.open(Settings(data_dir=tmp_path / "data"))
    assert Assessor(db).run() == 1
    stored = results.current(db, [eye_id(PATIENT.id, eye) for eye in Eye])
    for eye in expected:
        result = stored[eye_id(PATIENT.id, eye.eye)].result
        assert len(result.basis) == 6
        assert (
            isopter.EyeAssessment(**asdict(result.assessment), patient_id="100234", authority="HOSPITAL")
            == eye
        )
