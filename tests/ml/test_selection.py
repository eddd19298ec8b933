import pytest
from msgspec.structs import replace

from ml.clinical.exams import Strategy
from ml.clinical.grids import Pattern
from ml.results import FlagCode, Level, Model
from ml.selection import Reason
from ml.simulate.cohort import day
from tests.ml.eyes import codes, field, half_years, indices, reading, stable


def reasons(assessment):
    return [test.reason for test in assessment.left_out]


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        ({"false_positive_pct": 15}, Reason.FALSE_POSITIVES),
        ({"strategy": Strategy.SWAP}, Reason.SWAP),
        ({"strategy": Strategy.SCREENING}, Reason.SCREENING),
        ({"stimulus_size": 5}, Reason.STIMULUS_SIZE),
    ],
)
def test_a_field_that_is_left_out_changes_no_number_and_is_named(judge, odd, reason):
    without, found = judge(stable()), judge([*stable(), field(4, -3, **odd)])
    assert (found.md_rate, found.forecast, found.last_test) == (without.md_rate, without.forecast, day(3.5))
    assert [(test.day, test.reason) for test in found.left_out] == [(day(4), reason)]
    assert any(flag.code is FlagCode.TEST_LEFT_OUT and "newest" in flag.text for flag in found.flags)


@pytest.mark.parametrize("lapse", [{"false_negative_pct": 40}, {"fixation_loss_pct": 40}])
def test_false_negatives_and_fixation_losses_only_flag(judge, lapse):
    found = judge([*stable(), field(4, false_positive_pct=14, **lapse)])
    assert (found.fields_used, found.left_out) == (9, [])
    assert FlagCode.UNRELIABLE_TEST in codes(found)


def test_unreliable_fields_are_used_when_no_other_remains_but_never_reassure(judge):
    found = judge(stable(false_positive_pct=30))
    assert found.fields_used == 8
    assert FlagCode.UNRELIABLE_TEST in codes(found)
    assert found.progression.level is found.rapid_worsening.level is Level.INDETERMINATE


@pytest.mark.parametrize(
    ("scan", "reason"),
    [
        (reading(1, "Cirrus 5000", rnfl_mean=80, oct_signal=5), Reason.WEAK_SIGNAL),
        (reading(1, "Spectralis", rnfl_mean=80, oct_signal=12), Reason.WEAK_SIGNAL),
        (reading(1, "Cirrus 5000", rnfl_mean=30, oct_signal=9), Reason.ARTEFACT),
        (reading(1, "Spectralis", rnfl_mean=80, oct_signal=25), Reason.OTHER_SCANNER),
    ],
)
def test_a_poor_scan_or_another_scanners_is_left_out(judge, scan, reason):
    assert reasons(judge([*stable(), scan, reading(2, "Cirrus 5000", rnfl_mean=31, oct_signal=6)])) == [
        reason
    ]


def test_a_clinicians_exclusion_and_baseline_are_kept_to_without_a_flag(judge):
    before, bad, after = [field(year - 0.0, 3 * year) for year in (0, 1)], field(2.2, 15), stable(12, 4)[4:]
    found = judge([*before, bad, *after], excluded=frozenset({bad.id}), baseline=day(2))
    assert found.md_rate == judge(after).md_rate
    assert reasons(found) == [Reason.BEFORE_BASELINE] * 2 + [Reason.EXCLUDED]
    assert FlagCode.TEST_LEFT_OUT not in codes(found)


def test_a_baseline_after_the_last_test_leaves_that_test_alone(judge):
    assert judge(stable(), baseline=day(9)).fields_used == 1


def test_an_eye_whose_exams_are_all_excluded_gets_no_numbers(judge):
    found = judge(stable(2), excluded=frozenset(exam.id for exam in stable(2)))
    assert set(found.absent) == set(Model)
    assert [found.risk(model) for model in Model] == [None] * 3


@pytest.mark.parametrize("switch", [3, 5, 7])
def test_fields_with_points_and_with_md_alone_are_one_series(judge, switch):
    years = half_years(10)
    found = judge([*map(field, years[:switch]), *(indices(year, -0.2) for year in years[switch:])])
    assert (found.fields_used, found.left_out, found.priority) == (10, [], "stable")
    assert (found.measured.md, found.last_field, found.last_points) == (
        -0.2,
        day(4.5),
        day(years[switch - 1]),
    )


def test_a_field_with_both_kinds_of_md_joins_their_scales(judge):
    found = judge([*stable(5), field(2.5, md=-4.0), *(indices(year, -4.0) for year in (3, 3.5, 4))])
    assert abs(found.measured.md_slope.estimate) < 0.1
    assert (found.flags, found.priority) == ([], "stable")


def test_the_devices_md_is_followed_when_every_field_has_one(judge):
    found = judge(stable(md=-3.0))
    assert found.device_md
    assert found.md.estimate == pytest.approx(-3, abs=0.3)
    assert judge([*stable(md=-3.0), field(4)]).md.estimate == pytest.approx(0, abs=0.5)


@pytest.mark.parametrize("pattern", list(Pattern))
def test_a_normal_field_is_normal_on_every_patterns_own_scale(judge, pattern):
    found = judge(stable(pattern=pattern))
    assert found.md.estimate == pytest.approx(0, abs=0.6)
    assert found.central_field.probability < 0.2
    assert (found.forecast[0].sensitivity is None) == (pattern is Pattern.P10_2)


def test_24_2s_24_2cs_and_30_2s_share_a_trend_that_g1s_and_10_2s_stay_out_of(judge):
    patterns = [Pattern.G1, Pattern.P30_2, Pattern.P24_2, Pattern.P10_2, Pattern.P24_2C]
    found = judge([field(year, pattern=pattern) for year, pattern in enumerate(patterns)])
    assert (found.fields_used, found.pattern, reasons(found)) == (3, Pattern.P24_2, [Reason.OTHER_PERIMETER])


def test_the_trend_follows_the_10_2s_once_the_clinic_has_moved_on_to_them(judge):
    found = judge([*stable(4), *(field(year, year, pattern=Pattern.P10_2) for year in range(3, 9))])
    assert found.pattern is Pattern.P10_2
    assert found.md_rate.low < -1 < found.md_rate.high
    assert "10-2 MD" in found.summary


def test_points_that_go_unmeasured_are_no_change(judge):
    exams = stable(10, [25.0] * 18 + [0.0] * 36)
    exams[5:] = [replace(exam, sensitivity=(None,) * 18 + exam.sensitivity[18:]) for exam in exams[5:]]
    assert abs(judge(exams).md_rate.estimate) < 0.2
