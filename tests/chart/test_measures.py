"""A measure is one entry of MEASURES."""

import runpy
from datetime import date

import pytest

from gateway.record.exam_matching import agreement
from gateway.record.findings import Findings, Unreadable
from gateway.terminology import units
from ml.clinical.exams import MEASURES, Exam, Eye, Kind, Match, Measure, Role

HYSTERESIS = Measure("Corneal hysteresis", Kind.CLINICAL, unit="mm[Hg]", low=0, high=25)


def test_each_kind_of_exam_has_one_main_measure():
    assert [measure.kind for measure in MEASURES.values() if measure.role is Role.MAIN] == list(Kind)


def test_a_unit_with_no_spellings_fails_at_import(monkeypatch):
    monkeypatch.setitem(MEASURES, "hysteresis", HYSTERESIS._replace(unit="Pa"))
    with pytest.raises(LookupError, match="hysteresis"):
        runpy.run_path(units.__file__)


def test_the_entry_says_whether_two_reports_are_one_test(monkeypatch):
    monkeypatch.setitem(MEASURES, "hysteresis", HYSTERESIS._replace(match=Match.IDENTIFIES, tolerance=0.1))
    first, rounded, other = (
        Exam(Eye.OD, date(2024, 1, 2), values={"hysteresis": v}) for v in (9.84, 9.8, 10)
    )
    assert (agreement(first, rounded), agreement(first, other)) == (1, None)


def test_the_entry_says_how_two_values_at_one_visit_combine(monkeypatch):
    findings = Findings(values={"hysteresis": 9.0})
    monkeypatch.setitem(MEASURES, "hysteresis", HYSTERESIS)
    with pytest.raises(Unreadable, match="two values"):
        findings.combine("hysteresis", 11)
    monkeypatch.setitem(MEASURES, "hysteresis", HYSTERESIS._replace(combine=max))
    findings.combine("hysteresis", 11)
    assert findings.values == {"hysteresis": 11}
