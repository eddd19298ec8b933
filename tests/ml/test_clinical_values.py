import numpy as np
import pytest
from msgspec.structs import replace

from ml.assess import assess
from ml.clinical.exams import NOT_SEEN
from ml.results import FlagCode, Priority
from ml.verdict.limits import Limits
from tests.ml.eyes import field, history, reading, stable

URGENT, REVIEW, REPEAT, WATCH, STABLE = Priority
HIGH, RAISED, LOW = FlagCode.HIGH_PRESSURE, FlagCode.RAISED_PRESSURE, FlagCode.LOW_PRESSURE
ACUITY, FOVEA = FlagCode.ACUITY_FALL, FlagCode.FOVEA_FALL


def yearly(measure, values):
    """The last is on the day of the last of eight stable fields."""
    return [reading(3.5 - back, **{measure: value}) for back, value in enumerate(reversed(values))]


def said(found):
    return {
        flag.code: flag.priority for flag in found.flags if flag.code in (HIGH, RAISED, LOW, ACUITY, FOVEA)
    }


@pytest.mark.parametrize(
    ("pressures", "priority"),
    [
        ((15, 16, 40), URGENT),
        ((15, 16, 39.9), REVIEW),
        ((30,), REVIEW),
        ((15, 16, 26), WATCH),
        ((25, 26, 26), STABLE),
        ((15, 16, 23), STABLE),
        ((15, 16, 6), STABLE),
        ((15, 16, 5), REVIEW),
        ((15, 50, 16), STABLE),
        ((15, 2, 12), STABLE),
    ],
)
def test_the_newest_pressure_sets_the_priority_of_a_stable_eye(judge, pressures, priority):
    assert judge([*stable(), *yearly("iop", pressures)]).priority is priority


@pytest.mark.parametrize(
    ("loss", "pressures", "priority"),
    [(4, (25, 26), WATCH), (8, (22, 26), WATCH), (8, (25, 26), REVIEW), (15, (22, 26), REVIEW)],
)
def test_a_raised_pressure_counts_for_more_in_a_damaged_eye(judge, loss, pressures, priority):
    assert said(judge([*stable(8, loss), *yearly("iop", pressures)])) == {RAISED: priority}


def test_the_days_peak_counts_and_its_range_is_given(judge):
    found = judge([*stable(), reading(3.5, iop=46), reading(3.5, iop=21)])
    assert found.priority is URGENT
    assert "from 21 to 46" in found.flags[0].text


def test_a_high_pressure_stands_until_another_is_measured(judge):
    found = judge([*stable(), reading(2, iop=44)])
    assert found.priority is URGENT
    assert "none has been recorded since" in found.flags[0].text


@pytest.mark.parametrize(
    "exam",
    [reading(4, "Cirrus", iop=45, rnfl_mean=80, oct_signal=3), field(4, iop=45, false_positive_pct=40)],
)
def test_only_a_clinician_can_exclude_a_pressure(judge, exam):
    assert said(judge([*stable(), exam])) == {HIGH: URGENT}
    assert said(judge([*stable(), exam], excluded=frozenset({exam.id}))) == {}


def test_a_very_low_pressure_is_urgent_if_acuity_fell_with_it(judge):
    exams = [*stable(), *yearly("iop", (14, 14, 3))]
    assert said(judge([*exams, *yearly("acuity_logmar", (0.1, 0.1, 0.1))])) == {LOW: REVIEW}
    assert said(judge([*exams, *yearly("acuity_logmar", (0.1, 0.1, 0.4))]))[LOW] is URGENT


@pytest.mark.parametrize(
    ("measure", "values", "limit", "expected"),
    [
        ("iop", (15, 35), {"iop_urgent_mmhg": 35}, {HIGH: URGENT}),
        ("iop", (15, 27), {"iop_review_mmhg": 26}, {HIGH: REVIEW}),
        ("iop", (15, 22), {"iop_raised_mmhg": 22}, {RAISED: WATCH}),
        ("iop", (15, 7), {"iop_low_mmhg": 8}, {LOW: REVIEW}),
        ("acuity_logmar", (0, 0, 0, 0.3), {"acuity_fall_logmar": 0.4}, {}),
        ("fovea", (35, 35, 35, 29), {"fovea_fall_db": 5}, {FOVEA: REPEAT}),
    ],
)
def test_a_site_sets_the_limits(bundle, measure, values, limit, expected):
    eyes = [history([*stable(), *yearly(measure, values)])]
    assert said(assess(eyes, bundle, limits=Limits(**limit))[0]) == expected
    assert said(assess(eyes, bundle)[0]) != expected


@pytest.mark.parametrize(
    ("logmar", "priority"),
    [
        ((0, 0, 0, 1.0), URGENT),
        ((0, 1.0), URGENT),
        ((0, 0, 0, 0.5), REVIEW),
        ((0, 0, 0, 1.0, 1.0, 1.0), REVIEW),
        ((0.1, 0.1, 0.1, 0.3), REPEAT),
        ((0.1, 0.1, 0.1, 0.3, 0.3), REVIEW),
        ((0, 0.1, 0.1, 0.2, 0.3, 0.3, 0.4, 0.5), REVIEW),
        ((0.6, 0.6, 0.6, 0, 0, 0.4), REPEAT),
        ((0.1, 0.2, 0, 0, 0.2), WATCH),
        ((0.1, 0.1, 0.1, 0.4, 0.1), STABLE),
        ((0.1, 0.1, 0.1, 0.2), STABLE),
        ((1.0, 1.0, 1.1, 1.0, 1.2), STABLE),
        ((0, 0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0), STABLE),
    ],
)
def test_acuity_is_judged_against_the_eyes_own_level(judge, logmar, priority):
    assert judge([*stable(), *yearly("acuity_logmar", logmar)]).priority is priority


def test_the_days_best_acuity_counts(judge):
    assert said(judge([*yearly("acuity_logmar", (0, 0, 0, 0)), reading(3.5, acuity_logmar=0.8)])) == {}


def test_a_fall_that_was_never_measured_again_still_blocks_stable(judge):
    assert said(judge([*stable(16), *yearly("acuity_logmar", (0, 0, 0, 1.0))])) == {ACUITY: WATCH}


@pytest.mark.parametrize(
    ("db", "expected"),
    [
        ((35, 34, 36, 19), {FOVEA: REVIEW}),
        ((35, 34, 36, NOT_SEEN), {FOVEA: REVIEW}),
        ((35, 34, 36, 25), {FOVEA: REPEAT}),
        ((35, 34, 36, 25, 26), {FOVEA: REVIEW}),
        ((35, 34, 36, 31), {}),
        ((15, 18, 14, 9), {}),
    ],
)
def test_the_fovea_is_judged_against_the_eyes_own_level(judge, db, expected):
    assert said(judge([field(year, fovea=value) for year, value in enumerate(db)])) == expected


def test_a_fovea_measured_with_another_stimulus_is_not_compared(judge):
    exams = [*stable(fovea=35), field(4, fovea=18, stimulus_size=1)]
    assert said(judge(exams)) == {}
    assert said(judge([*exams[:-1], replace(exams[-1], values={"fovea": 18})])) == {FOVEA: REVIEW}


def test_ordinary_scatter_seldom_opens_a_task(bundle):
    rng = np.random.default_rng(0)
    eyes = [
        history(
            reading(visit / 2, acuity_logmar=rng.integers(0, 3) / 10, fovea=round(rng.normal(34, 2.5)))
            for visit in range(rng.integers(2, 12))
        )
        for _ in range(500)
    ]
    tasks = [any(priority.opens_task for priority in said(eye).values()) for eye in assess(eyes, bundle)]
    assert np.mean(tasks) <= 0.01
