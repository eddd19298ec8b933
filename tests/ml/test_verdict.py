"""The priority of textbook eyes, and the promises that hold for any eye."""

from datetime import date
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy.stats import linregress

from ml.assess import assess
from ml.clinical.exams import Eye
from ml.clinical.grids import Pattern
from ml.results import FlagCode, Level, Priority
from ml.simulate import cases, clinic, cohort, fields
from ml.simulate.cohort import day
from tests.ml.eyes import ARCUATE, X, Y, any_exam, codes, field, history, indices, reading, stable

OUT = np.hypot(X, Y)
SCOTOMA = 20.0 * ((Y == 3) & np.isin(X, (-3, -9)))


def series(*mds, apart=1.0):
    return [indices(test * apart, md) for test, md in enumerate(mds)]


@pytest.fixture(scope="module")
def unchanged():
    return cases.stable_eyes(30, seed=7)


@pytest.mark.parametrize("name", cases.KINDS)
def test_each_kind_of_case_gets_its_priority_and_no_changed_eye_is_stable(bundle, unchanged, name):
    kind = cases.KINDS[name]
    found = assess([cases.lay(name, eye, seed) for seed, eye in enumerate(unchanged)], bundle)
    # Five or six scans of one RNFL region are too noisy to confirm more without alarming ageing eyes.
    least = 0.75 if name.startswith("RNFL") else 0.85
    assert np.mean([kind.fits(eye.priority, codes(eye)) for eye in found]) >= least
    assert not kind.changed or Priority.STABLE not in {eye.priority for eye in found}


@pytest.mark.parametrize(
    ("loss", "values", "name"),
    [
        (24.0 * (OUT > 21), {}, "a lens rim"),
        (20.0 * (Y >= 15), {}, "a drooping lid"),
        (20.0 * (np.hypot(abs(X) - 9, abs(Y) - 9) > 6), {}, "a cloverleaf"),
        (6.0, {"false_negative_pct": 40}, "inattention"),
        (-14.0 * ((X + Y) % 24 == 0), {}, "trigger-happy"),
        (-2.0, {"false_positive_pct": 30}, "trigger-happy"),
    ],
)
def test_an_artefact_is_named_and_asks_for_a_repeat(judge, loss, values, name):
    found = judge([*stable(), field(4, loss, **values)])
    assert found.priority is Priority.REPEAT
    assert name in found.headline
    assert found.progression.probability < 0.5
    assert not codes(found) & {FlagCode.PROGRESSION, FlagCode.ACCELERATION, FlagCode.RAPID_WORSENING}


def test_a_late_steepening_asks_for_a_repeat_before_it_is_confirmed(judge):
    found = judge(series(*[-1.0] * 16, -1.2, -1.6, -2.1, -2.6, -3.1, apart=0.5))
    assert found.priority is Priority.REPEAT
    assert FlagCode.ACCELERATION in codes(found)
    assert found.overall_md_rate is None


def test_a_scotoma_by_fixation_is_a_repeat_until_it_is_confirmed(judge):
    once = [*stable(), field(4, SCOTOMA)]
    assert judge(once).priority is Priority.REPEAT
    assert "fixation" in judge(once).headline
    assert judge([*once, field(4.2, SCOTOMA)]).priority is Priority.REVIEW
    assert not judge([*once, field(4.2)]).priority.opens_task


def test_a_scotoma_in_the_10_2s_counts_beside_flat_24_2s(judge):
    scotoma = [20.0 * (place in (12, 13, 19, 20)) for place in range(68)]
    ten_twos = [field(year, np.multiply(scotoma, year > 2), pattern=Pattern.P10_2) for year in range(5)]
    assert judge([*stable(9), *ten_twos[:-1]]).priority is Priority.REPEAT
    assert judge([*stable(9), *ten_twos]).priority is Priority.REVIEW


def test_moving_on_to_10_2s_does_not_hide_what_the_wide_fields_showed(judge):
    wide = [field(year, 2 * year) for year in range(6)]
    found = judge([*wide, *(field(5 + n / 4, 8, pattern=Pattern.P10_2) for n in (1, 2, 3))])
    assert (found.pattern, found.priority) == (Pattern.P10_2, Priority.REVIEW)


@pytest.mark.parametrize("other", [{"stimulus_size": 5}, {"pattern": Pattern.G1}])
def test_a_fall_in_another_kind_of_test_is_not_hidden(judge, other):
    exams = [*stable(), field(4, 9, **other), field(4.5, 9, **other)]
    assert (judge(exams[:-1]).priority, judge(exams).priority) == (Priority.REPEAT, Priority.REVIEW)


def test_a_field_that_is_worse_in_spite_of_false_positives_counts(judge):
    worse = [indices(6, -9, false_positive_pct=15), indices(7, -12, false_positive_pct=16)]
    found = judge([*series(-3, -3.2, -2.9, -3.1, -3, -3.1), *worse])
    assert (found.priority, found.measured.md, found.measured.date) == (Priority.REVIEW, -12, day(7))


def test_a_baseline_before_an_unreliable_field_keeps_the_last_true_one(judge):
    found = judge([*stable(6, 15), field(3, -4, false_positive_pct=33)], baseline=day(2.8))
    assert found.measured.md < -14
    assert found.priority is Priority.REPEAT


def test_new_loss_at_the_midline_is_urgent_and_old_loss_is_one_review(judge):
    half = 25.0 * (X > 0)
    assert judge([*stable(), field(4, half)]).priority is Priority.URGENT
    assert judge([field(0, half)]).priority is Priority.URGENT
    for more in {}, {"baseline": day(6.4)}:
        old = judge(stable(14, half), **more)
        assert old.priority is Priority.REVIEW
    assert judge(stable(14, half)).next_test_months == 12
    assert judge([*stable(14, half / 2), field(7, half), field(7.5, half)]).priority is Priority.URGENT


def test_old_loss_at_the_midline_that_spreads_to_the_other_quadrant_is_new(judge):
    old, whole = 28.0 * (X > 0) * np.where(Y > 0, 1, 0.4), 28.0 * (X > 0)
    assert judge([*stable(12, old), field(6, whole), field(6.5, whole)]).priority is Priority.URGENT


def test_a_scotoma_that_came_went_and_came_back_is_not_stable(judge):
    assert judge([*stable(), field(4, SCOTOMA), field(4.5), field(5, SCOTOMA)]).priority is Priority.REPEAT


def test_a_change_of_perimeter_does_not_erase_confirmed_loss(judge):
    wide = [field(year, 2 * year) for year in range(6)]
    assert judge([*wide, field(5.1, 10, pattern=Pattern.G1)]).priority is Priority.REVIEW


def test_a_patient_whose_tests_are_left_out_is_still_seen(judge):
    found = judge([*stable(), field(7, false_positive_pct=30)])
    assert (found.last_test, found.last_seen, found.priority) == (day(3.5), day(7), Priority.REPEAT)


@pytest.mark.parametrize(
    ("measure", "values", "priority"),
    [
        ("acuity_logmar", (0, 0, 0, 0.8, 0.8, 2.7), Priority.URGENT),
        ("acuity_logmar", (0.6, 0.7, 0.8, 0, 0.5, 0.6), Priority.REVIEW),
        ("fovea", (36, 33, 30, 27, 24, 21), Priority.REVIEW),
    ],
)
def test_a_fall_counts_after_an_earlier_one_after_surgery_and_little_by_little(
    judge, measure, values, priority
):
    assert judge([field(year, **{measure: value}) for year, value in enumerate(values)]).priority is priority


def test_a_scan_that_names_no_device_is_from_the_eyes_only_one(judge):
    scans = [reading(n, "Cirrus" if n < 3 else None, rnfl_mean=95 if n < 3 else 75) for n in range(6)]
    assert judge([*stable(), *scans]).priority is Priority.REVIEW


def test_central_loss_opposite_a_temporal_quadrant_is_junctional(judge):
    fellow = (field(4, 18.0 * ((X > 0) & (Y > 0)), eye=Eye.OS),)
    assert judge([*stable(), field(4, 5 + 20.0 * (OUT < 11))], fellow=fellow).priority is Priority.URGENT


def test_old_central_damage_asks_for_a_10_2_and_opens_no_task(judge):
    found = judge(stable(10, 25.0 * (Y > 0)))
    assert FlagCode.CENTRAL_LOSS in codes(found)
    assert found.priority is Priority.STABLE


def test_the_measured_slope_stands_in_the_summary_beside_the_modelled_rate(judge):
    found = judge(series(*(-2 - test / 2 for test in range(6)), apart=0.4))
    assert found.priority is Priority.REVIEW
    assert found.measured.md_slope.estimate == -1.25 < found.md_rate.estimate
    assert "-1.25" in found.summary
    assert "expects less" in found.measured.note


def test_the_measured_slope_is_plain_regression_with_its_90_percent_interval(judge):
    exams = series(-1, -2.6, -2.2, -4.1, -4.0)
    line = linregress([exam.day.toordinal() / 365.25 for exam in exams], [e.values["md"] for e in exams])
    slope = judge(exams).measured.md_slope
    assert (slope.estimate, slope.low) == pytest.approx(
        (line.slope, line.slope - 2.353 * line.stderr), abs=0.01
    )
    assert judge(exams[:2]).measured.md_slope is None


@pytest.mark.parametrize("mds", [(-2, -6.1, -10), (-2, -6, -10, -14, -18), (*[-1] * 7, -9, -13.5)])
def test_a_confirmed_fall_is_acted_on_and_is_not_forecast_to_heal(judge, mds):
    found = judge(series(*mds))
    assert found.priority is Priority.REVIEW
    assert not codes(found) & {FlagCode.SUDDEN_CHANGE, FlagCode.LOW_CONFIDENCE, FlagCode.TOO_FEW_TESTS}
    assert found.forecast[0].md.estimate <= np.mean(mds[-2:])
    assert found.forecast[-1].md.estimate <= mds[-1] + 0.5
    assert found.milestones[0].passed == (mds[-1] <= -12)


def test_only_points_with_a_loss_of_their_own_are_sure(judge):
    found = judge([field(year, 3 * year * ARCUATE) for year in range(8)])
    assert found.worsening_points == np.flatnonzero(ARCUATE).tolist()
    assert judge([*stable(), field(4, 12)]).worsening_points == []


def assert_one_story(found):
    assert (found.priority is Priority.STABLE) == all(flag.priority is None for flag in found.flags)
    if found.md_rate is None:
        assert found.priority is not Priority.STABLE
        return
    rate, progression, rapid = found.md_rate, found.progression.probability, found.rapid_worsening.probability
    assert rapid <= progression
    for limit, chance in (-1, rapid), (-0.1, progression):
        for share, quantile in (0.05, rate.low), (0.5, rate.estimate), (0.95, rate.high):
            assert chance == share or (quantile < limit) == (chance > share)
    assert (progression >= 0.7) == (found.progression.level is Level.HIGH)
    assert progression < 0.7 or found.priority.rank >= Priority.REVIEW.rank
    assert found.priority is not Priority.STABLE or (progression < 0.3 and rapid < 0.1)
    ahead = [forecast.md.estimate for forecast in found.forecast]
    assert max(ahead) <= max(found.md.estimate, 0)
    assert (ahead[-1] - ahead[0]) * rate.estimate >= 0
    for milestone in found.milestones:
        assert milestone.passed == (found.measured.md <= milestone.md)
        assert milestone.passed == (milestone.probability == 1)
        assert milestone.probability >= 0.5 or ahead[-1] >= milestone.md


@settings(max_examples=120)
@given(st.lists(any_exam(), min_size=1, max_size=8))
def test_any_history_tells_one_story(bundle, exams):
    assert_one_story(assess([history(exams)], bundle)[0])


def test_a_whole_clinic_tells_one_story(bundle):
    for found in assess([eye for patient in clinic(300, 3, date(2026, 6, 1)) for eye in patient], bundle):
        assert_one_story(found)


def lowered(eye, by):
    last = eye.exams[-1]
    points = last.sensitivity and tuple(value and max(value - by, 0) for value in last.sensitivity)
    values = {name: value - by * (name == "md") for name, value in last.values.items()}
    return replace(eye, exams=(*eye.exams[:-1], replace(last, values=values, sensitivity=points)))


def assert_never_calmer(priorities):
    for before, after in pairwise(priorities):
        assert before.rank < Priority.REVIEW.rank or after.rank >= Priority.REVIEW.rank
        assert after is not Priority.STABLE or before is Priority.STABLE


@settings(max_examples=150)
@given(
    st.floats(-25, 2),
    st.floats(-2, 0.5),
    st.lists(st.tuples(st.floats(0.02, 2), st.floats(-2.5, 2.5)), min_size=2, max_size=12),
    st.sampled_from([0, 0, 20]),
)
def test_lowering_the_newest_md_never_calms_any_series(bundle, level, rate, tests, false_positives):
    years = np.cumsum([gap for gap, _ in tests])
    exams = [
        indices(year, level + rate * year + noise) for year, (_, noise) in zip(years, tests, strict=True)
    ]
    exams[-1].values["false_positive_pct"] = false_positives
    eyes = [lowered(history(exams), by) for by in (-8, -4, *np.arange(-2, 4, 0.5), 5, 8, 14)]
    assert_never_calmer([found.priority for found in assess(eyes, bundle)])


@pytest.mark.parametrize("tests", [4, 6, 10])
def test_lowering_the_newest_field_never_calms_an_eye_with_points(bundle, tests):
    rng, steps = np.random.default_rng(tests), (0, 1, 2, 4, 7)
    eyes = cohort.histories(rng, fields.draw(rng, 150), fields.schedule(rng, 150, tests))
    found = [assess([lowered(eye, by) for eye in eyes], bundle) for by in steps]
    for one in zip(*found, strict=True):
        assert_never_calmer([step.priority for step in one])
