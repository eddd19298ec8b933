from datetime import date

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from ml.assess import assess
from ml.clinical.exams import Eye, History
from ml.clinical.grids import BLIND_SPOT, GRIDS, Pattern
from ml.clinical.indices import total_deviation
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from ml.models.encode import encode
from ml.results import Assessment, FlagCode, Interval, Level, Model, PointIntervals
from ml.selection import select
from ml.simulate import clinic, cohort, fields
from tests.ml.eyes import ARCUATE, any_exam, codes, field, half_years, history, indices, reading, stable


@pytest.fixture(scope="module")
def eyes():
    odd = [[reading(0, iop=25)], [reading(0, rnfl_mean=70)], stable(pattern=Pattern.G1), stable(200)]
    odd += [stable(3, pattern=Pattern.P10_2), stable(2, pattern=Pattern.P24_2C)]
    return [eye for patient in clinic(15, 1, date(2026, 6, 1)) for eye in patient] + [*map(history, odd)]


def intervals(value):
    if isinstance(value, Interval | PointIntervals):
        yield np.array([value.low, value.estimate, value.high], float)
    elif isinstance(value, msgspec.Struct):
        yield from intervals(msgspec.structs.astuple(value))
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from intervals(part)


def test_an_eyes_result_does_not_depend_on_its_batch(eyes, bundle):
    together = assess(eyes, bundle)
    assert together == [assess([eye], bundle)[0] for eye in eyes]
    assert together == assess(eyes[::-1] * 5, bundle)[::-1][: len(eyes)]


def test_a_left_eye_gets_the_numbers_of_its_mirrored_right_eye(eyes, bundle):
    def as_eye(eye, side):
        return replace(eye, eye=side, exams=tuple(replace(exam, eye=side) for exam in eye.exams), fellow=())

    right, left = (assess([as_eye(eye, side) for eye in eyes], bundle) for side in Eye)
    assert [replace(found, eye=Eye.OD) for found in left] == right


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_gpu_gives_the_cpus_results(eyes):
    assert assess(eyes, ModelBundle.load(device="cuda")) == assess(eyes, ModelBundle.load(device="cpu"))


def test_the_models_keep_to_their_device_and_never_wait_for_it(eyes, bundle):
    """The meta device has no values, so reading one fails there, as does mixing in a tensor on the CPU."""
    batch = encode([select(eye) for eye in eyes])
    with torch.inference_mode():
        parts = ModelBundle.load(device="meta").predictor(batch, [1.0, 2.0])
    expected = bundle.predictor.predict(batch, [1.0, 2.0])._asdict()
    assert {name: (part.device.type, part.dtype, part.shape) for name, part in parts.items()} == {
        name: ("meta", torch.float64, part.shape) for name, part in expected.items()
    }


def test_an_eye_with_points_gets_every_part(judge):
    found = judge(
        [field(year, 2 * year * ARCUATE) for year in half_years(10)] + [field(1.1, stimulus_size=5)]
    )
    empty = [name for name in Assessment.__struct_fields__ if not getattr(found, name)]
    assert empty == ["device_md", "overall_md_rate", "ten_two", "structure", "absent"]
    assert min(found.sector_rates, key=lambda name: found.sector_rates[name].estimate) == "inferotemporal"
    assert "inferotemporal" in found.drivers[-1]
    rates = np.array(found.point_rates.estimate, float)
    assert np.nanmax(rates[ARCUATE]) < -1 < np.nanmin(rates[~ARCUATE])
    assert tuple(np.flatnonzero(np.isnan(rates))) == BLIND_SPOT[Pattern.P24_2]


def test_a_long_steady_loss_is_carried_forward_in_md_and_at_each_point(judge):
    found = judge([field(year, year * (0.5 + 2 * ARCUATE)) for year in half_years(14)])
    one, _, five = found.forecast
    assert five.md.estimate - one.md.estimate == pytest.approx(4 * found.md_rate.estimate, rel=0.35)
    change = np.array(five.sensitivity.estimate, float) - np.array(one.sensitivity.estimate, float)
    assert np.nanmean(change[ARCUATE]) < -4 < np.nanmean(change[~ARCUATE]) < -0.5
    assert five.md.high - five.md.low > one.md.high - one.md.low
    assert found.milestones[0].probability > 0.1 > found.milestones[1].probability


def test_md_alone_gives_rates_and_says_why_there_is_no_10_2(judge):
    found = judge([indices(year, -2 - 1.5 * year + 0.4 * (-1) ** year) for year in range(8)])
    assert found.md_rate.low < -1.5 < found.md_rate.high
    assert found.vfi_rate.high < 0
    assert {FlagCode.PROGRESSION, FlagCode.RAPID_WORSENING} <= codes(found)
    assert (found.forecast[0].sensitivity, found.point_rates, found.central_field) == (None, None, None)
    assert list(found.absent) == [Model.CENTRAL_FIELD]


def test_total_deviations_alone_give_what_their_sensitivities_give(judge):
    eye = history(stable(6, 12 * ARCUATE))

    def as_deviations(exam):
        td = total_deviation(exam.pattern, np.array(exam.sensitivity, float), eye.age(exam.day))
        return replace(exam, sensitivity=None, total_deviation=tuple(None if np.isnan(v) else v for v in td))

    assert judge(map(as_deviations, eye.exams)) == judge(eye.exams)


def test_a_pressure_alone_gives_no_risk(judge):
    assert set(judge([reading(0, iop=24)]).absent) == set(Model)


def test_a_scan_alone_gives_only_a_risk_and_it_is_not_low(judge):
    found = judge([reading(0, rnfl_mean=85)])
    assert set(found.absent) == {Model.PROGRESSION, Model.CENTRAL_FIELD}
    assert found.rapid_worsening.level is not Level.LOW
    assert (found.md_rate, found.forecast, found.next_test_months) == (None, [], 0)


def test_a_thinning_rnfl_raises_the_risk_and_is_named_as_a_driver(judge):
    tests = [field(year, 15 * ARCUATE + 0.5 * year) for year in (0, 1, 2)]
    steady, thinning = (
        judge(tests + [reading(year / 2, rnfl_mean=90 - loss * year / 2) for year in half_years(9)])
        for loss in (0, 4)
    )
    assert thinning.md_rate.estimate < steady.md_rate.estimate
    assert thinning.rapid_worsening.probability > steady.rapid_worsening.probability
    assert any("RNFL" in driver and "raised" in driver for driver in thinning.drivers)


@pytest.mark.parametrize("pattern", [Pattern.P10_2, Pattern.P24_2C])
def test_measured_central_points_shape_the_predicted_10_2(judge, pattern):
    scotoma = [(-1, 5), (1, 5), (-1, 7), (1, 7)]
    measured = field(1, [25.0 * (place in scotoma) for place in GRIDS[pattern]], pattern=pattern)
    place = GRIDS[Pattern.P10_2].index((1, 5))
    without, found = (judge(exams).central_field for exams in (stable(2), [*stable(2), measured]))
    assert found.sensitivity.estimate[place] < without.sensitivity.estimate[place] - 5
    assert without.preliminary and without.level is not Level.LOW


def test_the_rates_interval_holds_the_true_rate_and_beats_regression(bundle):
    rng = np.random.default_rng(5)
    made, years = fields.draw(rng, 600), fields.schedule(rng, 600, 6)
    rates = [found.md_rate for found in assess(cohort.histories(rng, made, years), bundle)]
    estimate, low, high = np.array([(rate.estimate, rate.low, rate.high) for rate in rates]).T
    truth, md = cohort.truth(made, years).md_rate, cohort.wide_tests(rng, made, years).mean(axis=2)
    plain = [np.polyfit(when, level + 0.06 * when, 1)[0] for when, level in zip(years, md, strict=True)]
    assert 0.85 <= np.mean((low <= truth) & (truth <= high)) <= 0.95
    assert np.abs(estimate - truth).mean() < 0.85 * np.abs(plain - truth).mean()


@pytest.mark.parametrize("years", [-1, 11, float("nan")])
def test_a_horizon_beyond_the_models_is_refused(bundle, years):
    with pytest.raises(IsopterError, match="0 to 10"):
        assess([history(stable(1))], bundle, [years])


@settings(max_examples=150)
@given(st.lists(any_exam(), min_size=1, max_size=8), st.none() | st.dates(date(1880, 1, 1), date(2050, 1, 1)))
def test_any_history_gets_finite_ordered_numbers_or_a_reason(bundle, exams, born):
    exams = tuple(sorted(exams, key=lambda exam: exam.day))
    (found,) = assess([History(Eye.OD, exams, born, fellow=exams)], bundle, [0, 10])
    assert msgspec.json.decode(msgspec.json.encode(found), type=Assessment) == found
    assert all((found.risk(model) is None) == (model in found.absent) for model in Model)
    for interval in intervals(found):
        assert not (np.diff(interval, axis=0) < 0).any()
        assert np.isnan(interval).sum() <= 6
