"""From the socket to a RiskAssessment, with the gateway's own worker and with Celery."""

import json
import random

import msgspec
import psutil
import pytest

from gateway.record.results import eye_id
from gateway.store import results
from ml.clinical.exams import Eye
from tests.support.orus import accepted, adt_merge, fields, new_patient, orus, risk


def send(gateway, *messages):
    assert accepted(gateway.send(*messages))
    gateway.settle()


def stored(gateway, patient, eye=Eye.OD):
    (version,) = results.current(gateway.database(), [eye_id(patient.id, eye)]).values()
    return version.result.assessment


def test_each_eye_gets_three_assessments_that_rest_on_all_its_exams(pipeline):
    patient = new_patient()
    send(pipeline, *orus(patient, fields(8, Eye.OD, -2.5) + fields(5, Eye.OS, 0, seed=1)))
    found = pipeline.search(f"RiskAssessment?patient.identifier={patient.number}")
    assert sorted(len(assessment["basis"]) for assessment in found) == [5, 5, 5, 8, 8, 8]
    worsening, stable = (risk(pipeline, patient, eye, "rapid-worsening")["prediction"][0] for eye in Eye)
    assert worsening["probabilityDecimal"] > 50 > 10 > stable["probabilityDecimal"]


def test_the_order_of_arrival_does_not_matter(pipeline):
    orderly, jumbled, exams = new_patient(), new_patient(), fields(7, db_per_year=-1)
    send(pipeline, *orus(orderly, exams))
    for message in random.Random(0).sample(orus(jumbled, exams), len(exams)):
        send(pipeline, message)
    assert stored(pipeline, jumbled) == stored(pipeline, orderly)


def test_a_resend_makes_no_new_version_and_a_new_exam_does(pipeline):
    patient = new_patient()
    *earlier, newest = orus(patient, fields())
    send(pipeline, *earlier)
    before = risk(pipeline, patient)
    send(pipeline, *earlier, earlier[0].replace(b"|P|2.5.1", b"2|P|2.5.1"))
    assert risk(pipeline, patient) == before
    send(pipeline, newest)
    assert int(risk(pipeline, patient)["meta"]["versionId"]) == int(before["meta"]["versionId"]) + 1


def test_a_left_eye_and_its_mirrored_right_eye_get_the_same_numbers(pipeline):
    right, left = new_patient(), new_patient()
    send(pipeline, *orus(right, fields(6, Eye.OD, -1.5)), *orus(left, fields(6, Eye.OS, -1.5)))
    a, b = stored(pipeline, right), stored(pipeline, left, Eye.OS)
    for part in "md_rate", "progression", "rapid_worsening", "forecast", "central_field", "point_rates":
        assert getattr(a, part) == getattr(b, part)


def test_assess_gives_the_gateways_numbers(pipeline, tmp_path):
    patient = new_patient()
    messages = orus(patient, fields(6, db_per_year=-1))
    send(pipeline, *messages)
    (tmp_path / "series.hl7").write_bytes(b"\n".join(messages))
    line = json.loads(pipeline.run("assess", tmp_path / "series.hl7", "--json").stdout)
    assert line == {"patient_id": patient.number, "authority": "HOSPITAL"} | json.loads(
        msgspec.json.encode(stored(pipeline, patient))
    )


def test_a_merge_withdraws_the_retired_patients_results_and_later_exams_follow_it(pipeline):
    retired, survivor, exams = new_patient(), new_patient(), fields()
    send(pipeline, *orus(retired, exams[:3]), *orus(survivor, exams[3:5]))
    send(pipeline, adt_merge(retired, survivor))
    send(pipeline, *orus(retired, exams[5:]))
    assert risk(pipeline, retired)["status"] == "entered-in-error"
    assert len(risk(pipeline, survivor)["basis"]) == 6


@pytest.mark.parametrize("status", ["D", "W"])
def test_withdrawing_an_eyes_last_exam_withdraws_its_assessments(pipeline, status):
    patient = new_patient()
    (message,) = orus(patient, fields(1))
    send(pipeline, message)
    send(
        pipeline,
        message.replace(b"|||||F\r", f"|||||{status}\r".encode()).replace(b"||||F\rOBX|1|", b"||||C\rOBX|1|"),
    )
    assert risk(pipeline, patient)["status"] == "entered-in-error"


def test_an_unreadable_exam_is_held_and_marks_the_patients_results(pipeline):
    patient = new_patient()
    *good, last = orus(patient, fields())
    send(pipeline, *good)
    (ack,) = pipeline.send(last.replace(b"18944008^Right eye", b"40638003^Both eyes"))
    pipeline.settle()
    assert "\rMSA|AE|" in ack
    assert "incomplete" in [flag.code for flag in stored(pipeline, patient).flags]
    send(pipeline, last)
    assert "incomplete" not in [flag.code for flag in stored(pipeline, patient).flags]


def test_the_listeners_process_never_loads_torch(pipeline):
    send(pipeline, *orus(new_patient(), fields(2)))
    libraries = [part.path for part in psutil.Process(pipeline.process.pid).memory_maps()]
    assert any("numpy" in path or "msgspec" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_status_names_the_worker_and_its_device(pipeline):
    send(pipeline, *orus(new_patient(), fields(1)))
    (worker,) = json.loads(pipeline.run("status", "--json").stdout)["workers"]
    assert f"{worker['name']} on {worker['device']}" in pipeline.run("status").stdout
