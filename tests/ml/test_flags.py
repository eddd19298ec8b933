import numpy as np
import pytest
from msgspec.structs import replace

from ml.clinical.exams import Eye, Operation, Strategy, Surgery
from ml.clinical.grids import Pattern
from ml.results import FlagCode, Level
from ml.simulate.cohort import day
from tests.ml.eyes import ARCUATE, X, Y, codes, field, half_years, indices, reading, stable

NASAL, TEMPORAL = 25.0 * (X < 0), 25.0 * (X > 0)


def fellow(loss):
    return (field(3.5, loss, eye=Eye.OS),)


def losing(a_year, where=1.0, tests=10, start=0.0, **more):
    return [field(year, a_year * max(year - start, 0) * where, **more) for year in half_years(tests)]


def with_point(exam, **places):
    points = list(exam.sensitivity)
    for name, value in places.items():
        points[int(name[1:]) - 1] = value
    return replace(exam, sensitivity=tuple(points))


STORIES = {
    FlagCode.POSSIBLY_NEUROLOGICAL: (stable(8, NASAL), {"fellow": fellow(TEMPORAL)}),
    FlagCode.RAPID_WORSENING: (losing(2, 0.5 + 2 * ARCUATE), {}),
    FlagCode.ACCELERATION: (losing(2, tests=21, start=8), {}),
    FlagCode.PROGRESSION: (losing(2, ARCUATE), {}),
    FlagCode.TEN_TWO_WORSENING: ([*stable(), *losing(2, tests=6, pattern=Pattern.P10_2)], {}),
    FlagCode.ARTEFACT: ([*stable(), field(4, 20.0 * (Y == 21))], {}),
    FlagCode.FOCAL_LOSS: ([*stable(), field(4, 20.0 * ((Y == 3) & (abs(X) == 3)))], {}),
    FlagCode.WORSE_LEFT_OUT: ([*stable(), field(4, 8, stimulus_size=5)], {}),
    FlagCode.RNFL_SWELLING: ([reading(0, rnfl_mean=90), reading(1, rnfl_mean=160)], {}),
    FlagCode.UNEVEN_FALL: (
        [indices(n * 0.4, md) for n, md in enumerate((-7.5, -10.4, -10.3, -9.8, -10, -13.5))],
        {},
    ),
    FlagCode.MIXED_MD: ([*stable(), indices(4, -0.5)], {}),
    FlagCode.NO_RECENT_FIELD: ([*stable(), reading(7, iop=15)], {}),
    FlagCode.UNSETTLED: ([*stable(), field(4, 2.3)], {}),
    FlagCode.SUDDEN_CHANGE: ([*stable(), field(4, 6)], {}),
    FlagCode.CENTRAL_LOSS: (stable(8, 25.0 * ((Y > 0) & (X < 6))), {}),
    FlagCode.RNFL_THINNING: ([reading(year, rnfl_mean=95 - 3 * year) for year in half_years(8)], {}),
    FlagCode.GANGLION_CELL_THINNING: ([reading(year, gcipl_mean=84 - 3 * year) for year in range(5)], {}),
    FlagCode.POSSIBLE_THINNING: ([reading(0, rnfl_mean=95), reading(1, rnfl_mean=80)], {}),
    FlagCode.HIGH_PRESSURE: ([*stable(), reading(4, iop=35)], {}),
    FlagCode.RAISED_PRESSURE: ([*stable(8, 4), reading(4, iop=26)], {}),
    FlagCode.LOW_PRESSURE: ([*stable(), reading(4, iop=3)], {}),
    FlagCode.ACUITY_FALL: ([*stable(acuity_logmar=0), field(4, acuity_logmar=1.0)], {}),
    FlagCode.FOVEA_FALL: ([*stable(fovea=35), field(4, fovea=15)], {}),
    FlagCode.POSSIBLY_CATARACT: (losing(0.8), {}),
    FlagCode.AT_FLOOR: (stable(8, 28), {}),
    FlagCode.SPANS_SURGERY: (stable(), {"surgeries": (Surgery(Eye.OD, day(2), Operation.GLAUCOMA),)}),
    FlagCode.BLIND_SPOT_SIDE: ([*stable(), field(4, blind_spot_x=-15)], {}),
    FlagCode.INCOMPLETE: (stable(), {"incomplete": True}),
    FlagCode.BIRTH_DATE_CONFLICT: (stable(), {"birth_date_conflict": True}),
    FlagCode.UNRELIABLE_TEST: ([*stable(), field(4, false_positive_pct=30)], {}),
    FlagCode.TEST_LEFT_OUT: ([*stable(), field(1.2, false_positive_pct=30)], {}),
    FlagCode.STRATEGY_CHANGE: (
        [*stable(strategy=Strategy.SITA_STANDARD), field(4, strategy=Strategy.SITA_FASTER)],
        {},
    ),
    FlagCode.UNUSUAL_INPUT: ([*stable(), with_point(field(4), s20=49.0)], {}),
    FlagCode.TOO_FEW_TESTS: (stable(4), {}),
    FlagCode.LOW_CONFIDENCE: ([field(0, 20 * ARCUATE + 5), field(0.3, 20 * ARCUATE + 8)], {}),
}


@pytest.mark.parametrize("code", list(FlagCode))
def test_every_flag_is_raised_by_the_eye_that_it_describes(judge, code):
    exams, more = STORIES[code]
    found = judge(exams, **more)
    assert code in codes(found)
    ranks = [flag.priority.rank if flag.priority else 0 for flag in found.flags]
    assert ranks == sorted(ranks, reverse=True)
    assert found.priority.rank == ranks[0]


def test_a_stable_healthy_eye_raises_no_flag_and_waits_a_year(judge):
    found = judge(stable(10))
    assert (found.flags, found.next_test_months) == ([], 12)
    assert found.progression.level is found.rapid_worsening.level is Level.LOW
    assert found.summary.startswith("No sign of worsening")


@pytest.mark.parametrize(
    ("own", "other", "words"),
    [
        (NASAL, TEMPORAL, "to the left in both eyes"),
        (TEMPORAL, NASAL, "to the right in both eyes"),
        (TEMPORAL * (Y > 0), TEMPORAL * (Y > 0), "temporal loss in both eyes"),
        (TEMPORAL, None, "temporal loss in this eye"),
        (TEMPORAL, 0.0, "temporal loss in this eye"),
        (TEMPORAL, 35.0, "temporal loss in this eye"),
        (NASAL, 0.0, "nasal loss in this eye"),
        (NASAL * (Y > 0), NASAL * (Y > 0), None),
        (14 + NASAL, 14 + NASAL, None),
        (25.0 * (Y > 0), 25.0 * (Y > 0), None),
    ],
)
def test_loss_at_the_vertical_midline_is_judged_on_both_eyes(judge, own, other, words):
    found = judge(stable(8, own), fellow=() if other is None else fellow(other))
    texts = [flag.text for flag in found.flags if flag.code is FlagCode.POSSIBLY_NEUROLOGICAL]
    assert [words in text for text in texts] == ([True] if words else [])


def test_eight_stable_years_do_not_hide_two_of_rapid_loss(judge):
    found = judge(losing(2, tests=21, start=8))
    assert found.overall_md_rate.estimate > -0.5
    assert found.md_rate == found.recent_md_rate
    assert found.recent_md_rate.low < -2 < found.recent_md_rate.high < -1
    assert found.rapid_worsening.level is Level.HIGH
    assert "lately" in found.summary


def test_steady_rapid_loss_is_neither_acceleration_nor_sudden_nor_cataract(judge):
    found = judge(losing(1.5, 0.3 + 2 * ARCUATE, 14))
    assert not codes(found) & {FlagCode.ACCELERATION, FlagCode.SUDDEN_CHANGE, FlagCode.POSSIBLY_CATARACT}


def test_after_a_sudden_fall_the_intervals_allow_that_it_is_real(judge):
    last = field(4, NASAL)
    found = judge([*stable(), last])
    assert found.md.low < -12 < found.md.estimate < -4
    for forecast in found.forecast:
        assert forecast.md.low < -12
        assert not (np.array(forecast.sensitivity.low, float) > np.array(last.sensitivity, float)).any()


@pytest.mark.parametrize(
    "exams", [stable(12, 28), [*stable(12), reading(5, "Cirrus", rnfl_mean=56)], stable(2)]
)
def test_an_eye_at_the_floor_or_with_too_few_tests_is_never_called_stable(judge, exams):
    found = judge(exams)
    assert Level.LOW not in (found.progression.level, found.rapid_worsening.level)
    assert "No sign" not in found.summary
    assert found.next_test_months <= 6


def test_a_replaced_lens_is_not_blamed_and_the_other_eyes_surgery_does_not_count(judge):
    surgeries = Surgery(Eye.OD, day(-1), Operation.CATARACT), Surgery(Eye.OS, day(2), Operation.GLAUCOMA)
    assert not codes(judge(losing(0.8), surgeries=surgeries)) & {
        FlagCode.POSSIBLY_CATARACT,
        FlagCode.SPANS_SURGERY,
    }


def test_a_blind_spot_among_the_nasal_points_suggests_the_other_eye(judge):
    assert FlagCode.BLIND_SPOT_SIDE in codes(judge([with_point(field(0), s30=0.0, s35=29.0)]))
    assert FlagCode.BLIND_SPOT_SIDE not in codes(judge([with_point(field(0, blind_spot_x=15), s35=0.0)]))


@pytest.mark.parametrize("born", [day(-9), None])
def test_a_child_or_an_unknown_age_is_unusual(judge, born):
    assert FlagCode.UNUSUAL_INPUT in codes(judge(stable(), birth_date=born))


def test_a_recent_10_2_answers_the_call_for_one(judge):
    exams, _ = STORIES[FlagCode.CENTRAL_LOSS]
    assert judge(exams).central_field.order_test
    found = judge([*exams, field(3.4, 8, pattern=Pattern.P10_2)])
    assert not found.central_field.order_test
    assert FlagCode.CENTRAL_LOSS not in codes(found)


def test_worsening_10_2s_are_not_hidden_by_stable_24_2s(judge):
    found = judge([*stable(10), *losing(1.2, tests=9, pattern=Pattern.P10_2)])
    assert FlagCode.TEN_TWO_WORSENING in codes(found)
    assert found.ten_two.measured.md_slope.low < -1.2 < found.ten_two.measured.md_slope.high
    assert found.ten_two.progression.level is Level.HIGH
    assert found.summary.startswith("The measured 10-2s are worsening")


def test_rapid_worsening_is_called_likely_only_above_an_even_chance(judge):
    found = [judge([indices(year, -1 - loss * year / 10) for year in range(8)]) for loss in range(6, 20)]
    flagged = [one for one in found if {FlagCode.PROGRESSION, FlagCode.RAPID_WORSENING} <= codes(one)]
    assert {(one.rapid_worsening.probability > 0.5, one.summary.partition(":")[0]) for one in flagged} == {
        (True, "Likely worsening rapidly"),
        (False, "Likely worsening, perhaps rapidly"),
    }
