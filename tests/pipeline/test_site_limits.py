"""The limits that a site sets for the verdict."""

import subprocess
from datetime import date

import pytest
import sqlalchemy as sa

import isopter
from gateway.formats.hl7.exam_oru import oru
from gateway.record.facts import ExamReport
from gateway.record.limits import LimitSettings, site_limits
from gateway.settings import Settings
from gateway.store import limits, record, results, status
from gateway.store.schema import patients
from ml.clinical.exams import Exam, Eye
from ml.errors import IsopterError
from ml.results import Priority
from ml.verdict.limits import Limits
from tests.fhir.clinic import Clinic, extensions
from tests.support.facts import A, arrival
from tests.support.gateway import ISOPTER, Gateway, environment
from tests.support.programs import eventually
from workers.assess import Assessor

PRESSURE = Exam(Eye.OD, date.today(), values={"iop": 35.0})
STRICT = Limits(iop_urgent_mmhg=34)


def priority(db):
    return results.history(db, f"{A.id}-od")[0].result.assessment.priority


def test_every_limit_is_a_setting():
    assert tuple(LimitSettings.model_fields) == Limits.__struct_fields__
    assert site_limits(Settings()) == Limits()


@pytest.mark.parametrize(
    "wrong",
    [
        {"iop_urgent_mmhg": "29"},
        {"iop_raised_mmhg": "31"},
        {"iop_low_mmhg": "24"},
        {"iop_urgent_mmhg": "400"},
        {"acuity_fall_logmar": "0"},
        {"fovea_fall_db": "nan"},
    ],
    ids=str,
)
def test_a_wrong_limit_is_refused_by_name(wrong):
    with pytest.raises(IsopterError, match=f"ISOPTER_{next(iter(wrong)).upper()}"):
        site_limits(Settings(**wrong))


def test_files_and_python_follow_the_limits(tmp_path, monkeypatch):
    (path := tmp_path / "pressure.hl7").write_bytes(oru(PRESSURE, A))
    assert isopter.assess(path)[0].priority is Priority.REVIEW
    monkeypatch.setenv("ISOPTER_IOP_URGENT_MMHG", "34")
    assert isopter.assess(path)[0].priority is Priority.URGENT
    done = subprocess.run(
        [ISOPTER, "assess", "--json", path], env=environment(iop_urgent_mmhg=34), capture_output=True
    )
    assert b'"priority":"urgent"' in done.stdout


def test_a_restart_with_new_limits_assesses_stored_eyes_again(tmp_path):
    def given(gateway):
        return extensions(gateway.search("RiskAssessment?method=progression")[0], "priority")

    with Gateway(tmp_path) as gateway:
        gateway.send(oru(PRESSURE, A))
        gateway.settle()
        assert given(gateway) == ["review"]
    with Gateway(tmp_path, iop_urgent_mmhg=34) as gateway:
        assert eventually(lambda: given(gateway) == ["urgent"], 120)


def test_a_worker_that_started_earlier_follows_new_limits_which_queue_everyone_once(db):
    limits.adopt(db, Limits())
    clinic = Clinic(db, Settings())
    clinic.tell(ExamReport(patient=A, key="P", exam=PRESSURE))
    assert [limits.adopt(db, each) for each in (Limits(), STRICT, STRICT)] == [0, 1, 0]
    with db.read() as connection:
        assert connection.scalar(sa.select(patients.c.backlog)) == 1
    clinic.assess()
    assert priority(db) is Priority.URGENT


def test_a_batch_that_was_in_hand_when_the_limits_changed_is_done_again(db, monkeypatch):
    record.commit(db, [arrival(ExamReport(patient=A, key="P", exam=PRESSURE))])
    save = results.save
    monkeypatch.setattr(results, "save", lambda *batch: (limits.adopt(db, STRICT), save(*batch))[1])
    assessor = Assessor(db)
    assessor.run()
    assert (priority(db), status.status(db).pending) == (Priority.REVIEW, 1)
    assessor.run()
    assert (priority(db), status.status(db).pending) == (Priority.URGENT, 0)


def test_queueing_that_was_cut_short_is_done_at_the_next_start(db, monkeypatch):
    limits.adopt(db, Limits())
    Clinic(db, Settings()).tell(ExamReport(patient=A, key="P", exam=PRESSURE))
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(record, "touch", lambda *_, **__: 1 / 0)
        limits.adopt(db, STRICT)
    assert limits.adopt(db, STRICT) == 1
