"""The worklist's and the senders' queries, and the scoring of predictions, on both databases."""

import itertools
from datetime import UTC, date, datetime, timedelta

import pytest
from fastapi.testclient import TestClient
from msgspec.structs import replace

from gateway.monitoring import metrics, quality
from gateway.monitoring.scoring import Event, Target
from gateway.record.facts import ExamReport, Procedure
from gateway.record.identity import PatientId, Person
from gateway.record.messages import Arrival, Format, Problem, Reading, State
from gateway.record.results import Result, eye_id, task_state
from gateway.record.reviews import findings
from gateway.settings import Settings
from gateway.store import charts, record, results, tokens, traffic, worklist
from gateway.store.messages import Selection, find
from gateway.store.queue import PATIENTS
from gateway.store.schema import messages
from gateway.store.worklist import Order, Query, View
from gateway.web.app import create_app
from gateway.web.context import Gateway
from ml.clinical.exams import Exam, Eye, Operation, Strategy, Surgery
from ml.clinical.grids import Pattern
from ml.results import (
    Assessment,
    CentralField,
    Flag,
    FlagCode,
    Forecast,
    Interval,
    Level,
    PointIntervals,
    Priority,
    Risk,
)
from tests.support.console import falling
from tests.support.facts import arrival, report

FLAGGED = [Flag(FlagCode.PROGRESSION, "", Priority.REVIEW)]


def store(db, number, exams, person=None, **said):
    """Add exams, and a result that says what the test chooses."""
    who = PatientId("HOSPITAL", number)
    facts = [ExamReport(patient=who, key=f"{number}{e.day}{e.pattern}", exam=e, person=person) for e in exams]
    record.commit(db, [arrival(*facts)])
    lease, loaded = PATIENTS.claim(db, 10), charts.load(db, [who.id])
    chart = loaded[who.id]
    last = chart.exams[-1].exam.day
    found = Assessment(eye=Eye.OD, bundle="1", last_test=last, fields_used=len(chart.exams), summary="")
    found = replace(found, **{"last_field": last, "pattern": Pattern.P24_2, "device_md": True} | said)
    found = replace(found, priority=next(iter(findings(found).values()), Priority.STABLE))
    died = bool(chart.person.deceased)
    basis = [entry.observation_id for entry in chart.exams]
    result = Result(
        patient=who,
        assessment=found,
        basis=basis,
        deceased=died,
        task=task_state(found, None, list(findings(found)), died),
    )
    results.save(db, lease, loaded, {eye_id(who.id, Eye.OD): result}, {}, [])
    return who


def listed(db, *query, **named):
    return [
        row.number for row in worklist.rows(db, [eye for eye, _ in worklist.find(db, Query(*query, **named))])
    ]


def points(count, estimate, low, high):
    return PointIntervals(*([value] * count for value in (estimate, low, high)))


def test_each_eye_is_on_the_lists_that_it_belongs_on(db):
    centre = CentralField(points(68, 20, 10, 30), 0.9, Level.HIGH, order_test=True, preliminary=True)
    needy = {"flags": FLAGGED, "next_test_months": 4, "central_field": centre}
    store(db, "calm", falling(), rapid_worsening=Risk(0.2, Level.MODERATE), next_test_months=12)
    store(db, "flagged", falling(), flags=FLAGGED, rapid_worsening=Risk(0.1, Level.MODERATE))
    store(db, "late", falling(ended=200), **needy)
    store(db, "lapsed", falling(ended=800), **needy)
    store(db, "died", falling(ended=200), Person(deceased=True), **needy)

    assert listed(db) == ["flagged", "late"]
    assert listed(db, View.OVERDUE) == listed(db, View.TEN_TWO) == ["late"]
    assert listed(db, View.APART, Order.TESTED) == ["died", "lapsed"]
    assert listed(db, View.FOLLOWED, Order.RAPID) == ["calm", "flagged", "late"]
    assert listed(db, View.FOLLOWED, flag=FlagCode.PROGRESSION) == ["flagged", "late"]
    assert listed(db, View.FOLLOWED, priority=Priority.STABLE) == ["calm"]
    assert listed(db, View.FOLLOWED) == ["flagged", "late", "calm"]
    assert worklist.counts(db, Query()) == {view: len(listed(db, view)) for view in View}


def test_a_poison_exam_takes_down_neither_the_worklist_nor_the_scoring(db):
    store(db, "sound", falling(), flags=FLAGGED)
    poisoned = store(db, "poisoned", falling(), flags=FLAGGED)
    # No reader would let three points through as a 24-2.
    record.commit(db, [arrival(report(patient=poisoned, day=date.today(), sensitivity=(1.0, 2.0, 3.0)))])
    token = tokens.create(db, "sample", [tokens.Scope.READ])
    client = TestClient(create_app(Gateway(Settings(), db, None, lambda: None)))
    page = client.get("/", headers={"Authorization": f"Bearer {token}"}).text
    assert "Patient sound" in page and "Patient poisoned" in page and page.count("Result out of date") == 1
    list(quality.refresh(db))
    assert quality.latest(db).eyes == 1


def test_a_name_is_found_however_it_is_typed(db):
    who = store(db, "00123", falling(), Person("O'Sämple-Été", "Patient"))
    store(db, "00456", falling(), Person("Sample", "Patient"))
    for typed in "o'sample", "OSÄMPLE", "patient, ete", "00123", " 123 ":
        assert worklist.named(db, typed, 10) == [who.id], typed
    for typed in "%", "_", "patient 789":
        assert worklist.named(db, typed, 10) == [], typed


def test_a_sender_is_quiet_only_against_its_own_habit(db):
    now, bodies = datetime.now(UTC), itertools.count()
    hours_ago = {
        "stopped": range(72, 300, 24),
        "weekend": [50, 74, 98, 122, 146, 218, 242],
        "busy": [0, 0.5, 2, 30, 60],
        "import": [200, 200.1],
    }
    for sender, hours in hours_ago.items():
        for back in hours:
            reading = Reading(sender, problems=[Problem("", "held")] if back == 2 else [])
            (receipt,) = record.commit(db, [Arrival(Format.HL7, b"%d" % next(bodies), reading)])
            with db.write() as connection:
                one = messages.update().where(messages.c.id == receipt.message_id)
                connection.execute(one.values(received=now - timedelta(hours=back)))
    record.commit(db, [arrival(ExamReport(patient=PatientId("HOSPITAL", "1"), key="K", exam=falling()[0]))])

    found = {sender.name: sender for sender in traffic.senders(db)}
    assert [name for name, sender in found.items() if sender.quiet] == ["stopped"]
    busy = found["busy"]
    assert (busy.last_minute, busy.last_hour, busy.daily[-3:], busy.held) == (1, 2, [1, 1, 3], 1)
    assert (found["PERIMETER"].waiting, busy.waiting) == (1, 0)

    first, second = traffic.newest(db, Selection(sender="BUSY", since=now - timedelta(days=2)), 2)
    rest = traffic.newest(db, Selection(sender="BUSY", since=now - timedelta(days=2)), 9, second.id)
    assert [first.id - message.id for message in (second, *rest)] == [1, 2, 3]
    assert len(traffic.newest(db, Selection(sender="busy", state=State.SKIPPED), 9)) == 4


def test_an_application_names_its_senders_at_every_facility_and_no_other(db):
    senders = "HFA|NORTH", "HFA|SOUTH", "HFA", "HFA3|NORTH"
    record.commit(db, [Arrival(Format.HL7, name.encode(), Reading(name)) for name in senders])
    for name, wanted in ("hfa", senders[:3]), ("HFA|north", senders[:1]), ("HF_", ()):
        for search in traffic.newest, find:
            assert {found.sender for found in search(db, Selection(sender=name), 9)} == set(wanted)


def field(year, md, level=None, pattern=Pattern.P24_2, **others):
    sensitivity = level and (level,) * (54 if pattern is Pattern.P24_2 else 68)
    day = date(2010, 1, 1) + timedelta(round(365.25 * year))
    return Exam(Eye.OD, day, values={"md": md}, pattern=pattern, sensitivity=sensitivity, **others)


def scored(db):
    list(quality.refresh(db))
    return quality.latest(db)


FORECAST = [
    Forecast(1, Interval(-5, -6, -4), points(54, 25, 23, 27)),
    Forecast(2, Interval(-6, -7, -5), points(54, 24, 22, 26)),
]


def test_a_forecast_is_scored_against_later_tests_beside_the_baselines(db):
    store(db, "1", [field(0, -1, 30), field(1, -2, 29), field(2, -3, 28)], forecast=FORECAST)
    store(db, "1", [field(3, -5.5, 24), field(4, -9, 20)], forecast=FORECAST)
    found = {(row.target, row.horizon): row for row in scored(db).accuracy}
    figures = {key: (row.error, row.baseline, row.coverage) for key, row in found.items()}
    assert figures == {
        (Target.MD, "1 year"): pytest.approx((0.5, 2.5, 1), abs=0.01),
        (Target.MD, "2 years"): pytest.approx((3, 6, 0), abs=0.01),
        (Target.POINTS, "1 year"): pytest.approx((1, 4, 1), abs=0.01),
        (Target.POINTS, "2 years"): pytest.approx((4, 8, 0), abs=0.01),
    }
    assert found[Target.MD, "2 years"].regression == pytest.approx(4, abs=0.01)
    gauges = {
        (s.name, *s.labels.values()): s.value for family in metrics.model_gauges(db) for s in family.samples
    }
    assert gauges["isopter_model_baseline_error_db", "md", "2 years"] == pytest.approx(6)


def test_nothing_is_scored_that_the_model_saw_or_that_surgery_came_between(db):
    store(db, "backlog", [field(year, -year) for year in range(6)], forecast=FORECAST)
    who = store(db, "operated", [field(0, -1)], forecast=FORECAST)
    surgery = Surgery(Eye.OD, field(0.5, 0).day, Operation.GLAUCOMA)
    record.commit(db, [arrival(Procedure(patient=who, key="S", surgery=surgery))])
    store(db, "operated", [field(1, -9)], forecast=FORECAST)
    assert (scored(db).eyes, scored(db).accuracy) == (2, [])


def test_risks_are_set_against_what_happened(db):
    centre = CentralField(points(68, 14, 10, 18), 0.8, Level.MODERATE, order_test=True, preliminary=True)
    for number, rate, risk in ("fast", -2, 0.7), ("slow", -0.2, 0.1):
        said = {"forecast": FORECAST, "rapid_worsening": Risk(risk, Level.MODERATE), "central_field": centre}
        store(db, number, [field(0, 0, 30)], **said)
        later = [field(year, rate * year) for year in range(1, 5)]
        store(db, number, [field(0.1, -5, 12 if rate < -1 else 32, Pattern.P10_2), *later], **said)
    found = scored(db)
    rapid, central = found.calibration
    assert (rapid.event, central.event) == (Event.RAPID, Event.CENTRAL_DEFECT)
    assert [(group.predicted, group.observed) for group in rapid.bins] == [(0.1, 0), (0.7, 1)]
    assert (rapid.brier, rapid.baseline_brier) == pytest.approx((0.05, 0.25))
    assert (central.whole.observed, found.accuracy[-1].error, found.accuracy[-1].coverage) == (0.5, 10, 0.5)


def test_a_change_of_strategy_shows_as_drift(db):
    before = [field(n / 30, -3 - n % 2, strategy=Strategy.SITA_STANDARD) for n in range(30)]
    after = [field(2 + n / 100, -3 - n % 2, strategy=Strategy.SITA_FASTER) for n in range(30)]
    store(db, "1", before + after)
    assert [drift.input for drift in scored(db).drift if drift.trouble] == ["sita_faster"]
