import numpy as np
import pytest

from ml.clinical.exams import Eye
from ml.clinical.grids import Pattern
from ml.selection import has_points
from ml.simulate import cases
from ml.training.evaluation import priorities
from tests.ml.eyes import X, Y, field, half_years, history, stable

EYE = history(stable())


def points(exams):
    return np.array([exam.sensitivity for exam in exams if exam.pattern is Pattern.P24_2], float)


def newest_loss(exams):
    return points(exams)[:3].mean(axis=0) - points(exams)[-1]


@pytest.mark.parametrize("kind", cases.KINDS)
def test_a_case_follows_from_its_seed_and_keeps_the_eyes_dates(kind):
    case = cases.lay(kind, EYE, 1)
    assert case == cases.lay(kind, EYE, 1)
    assert kind == "unchanged" or case != cases.lay(kind, EYE, 2)
    assert [e.day for e in case.exams if e.pattern is Pattern.P24_2] == [e.day for e in EYE.exams]
    assert [exam.day for exam in case.exams] == sorted(exam.day for exam in case.exams)
    assert len({exam.id for exam in case.exams}) == len(case.exams)
    assert {exam.eye for exam in case.fellow} <= {case.eye.fellow}


def test_the_unchanged_control_is_the_eye_itself_on_either_side():
    laid = [cases.lay("unchanged", EYE, seed) for seed in range(8)]
    assert {case.eye for case in laid} == set(Eye)
    np.testing.assert_array_equal(points(laid[0].exams), points(EYE.exams))


@pytest.mark.parametrize("seed", range(5))
def test_homonymous_loss_is_temporal_in_one_eye_and_nasal_in_the_other(seed):
    case = cases.lay("homonymous, new", EYE, seed)
    own, other = (
        np.nanmean(loss[X > 0]) - np.nanmean(loss[X < 0])
        for loss in map(newest_loss, (case.exams, case.fellow))
    )
    assert own * other < -25


@pytest.mark.parametrize("seed", range(5))
def test_a_paracentral_scotoma_lies_by_fixation_in_one_hemifield(seed):
    lost = newest_loss(cases.lay("paracentral scotoma, once", EYE, seed).exams) > 6
    assert 0 < lost.sum() <= 4
    assert np.hypot(X, Y)[lost].max() < 10
    assert len(set(np.sign(Y[lost]))) == 1


def test_the_newest_fields_can_come_as_md_alone():
    exams = cases.lay("newest fields as MD alone", EYE, 0).exams
    assert [has_points(exam) for exam in exams] == [True] * 6 + [False] * 2
    assert exams[-1].values["md"] < -4


def test_too_short_a_series_carries_no_case():
    with pytest.raises(ValueError, match="5 full 24-2s"):
        cases.lay("lid", history(stable(4)), 0)


def test_only_a_flat_series_with_little_loss_is_early_and_stable():
    falling = [field(year, year) for year in half_years(8)]
    series = stable(), stable(8, 9), falling, stable(4)
    assert [priorities.is_early_and_stable(history(exams)) for exams in series] == [True, False, False, False]


@pytest.mark.parametrize(("eyes", "source"), [(3, "simulated eyes"), (20, "4 of the early, stable eyes")])
def test_the_report_says_which_eyes_carry_the_cases(bundle, eyes, source):
    patients = [(str(seed), history(stable(seed=seed))) for seed in range(eyes)]
    report = priorities.report(patients, bundle, count=4)
    assert f"laid over {source}" in report
    assert f"| Early and stable | {eyes} |" in report
    assert "| homonymous, new | urgent | 100.0% | 100.0% |" in report
    assert all(f"| {kind} |" in report for kind in cases.KINDS)
