from datetime import date

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_model
from sklearn.metrics import roc_auc_score

from ml.clinical.exams import Exam, Eye, History
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.norms import normal
from ml.errors import IsopterError
from ml.papers import Paper, central, glam, reproduce
from ml.papers.central import shapley_values
from ml.papers.central_pairs import eyes_with_fields, octopus_pairs, real_pairs
from ml.papers.glam_network import Design, Glam
from ml.papers.glam_series import gather
from ml.papers.learning import Schedule, fit
from ml.papers.rapid_inputs import field_image, scan_image
from ml.simulate import clinic, cohort, fields
from ml.training.figures import Bootstrap, figure, operating_points
from ml.training.split import Share, share


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def patients():
    random = np.random.default_rng(0)
    eyes = cohort.histories(random, fields.draw(random, 400), fields.schedule(random, 400, 5))
    return [(f"P{number}", eye) for number, eye in enumerate(eyes)]


def test_glam_learns_the_slopes_of_eyes_that_it_has_not_seen(patients):
    torch.manual_seed(0)
    train, validation, test = map(gather, (patients[:256], patients[256:300], patients[300:]))
    network, random = Glam(Design.FULL, 16, 0), np.random.default_rng(0)
    schedule = Schedule(100, 5e-3, patience=100, warm_up=5)
    fit(network, network.loss, lambda: train.redrawn(random).examples(), validation.examples(), schedule)
    error = abs(network(*test.inputs()).mean.detach().numpy() - test.rates()).mean(axis=0)
    assert (error < 0.7 * abs(train.rates().mean(axis=0) - test.rates()).mean(axis=0)).all()


def test_glam_is_reported_beside_plain_regression_and_its_weights_are_saved(patients, tmp_path):
    done = reproduce(Paper.GLAM, patients, seed=0, effort=0.01)
    error = {name: row[0].value for name, row in done.tables[0].rows.items()}
    assert error["Plain regression"] == 0
    assert error.keys() >= {*Design, glam.PUBLISHED, "Naive (training mean)", "Ridge on baseline MD"}
    assert sum(row[0].value for row in done.tables[3].rows.values()) == pytest.approx(1)

    done.save(tmp_path)
    saved, inputs = Glam(Design.FULL, glam.WIDTH, 0).eval(), gather(patients).inputs()
    load_model(saved, tmp_path / "full.safetensors")
    assert torch.equal(saved(*inputs).mean, done.networks["full"](*inputs).mean)
    assert "| Plain regression | 0.000 (0.000, 0.000) |" in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize("design", Design)
def test_glam_ignores_padding_and_only_the_dated_design_sees_dates(design):
    torch.manual_seed(0)
    network, points, dates = Glam(design, 8, 0).eval(), torch.rand(2, 6, 54), torch.rand(2, 6)
    rest = torch.tensor([3, 4]), torch.rand(2, 5)
    rates = network(points, dates, *rest).mean
    assert torch.allclose(rates, network(points[:, :4], dates[:, :4], *rest).mean, atol=1e-6)
    assert torch.equal(rates, network(points, 2 * dates, *rest).mean) != (design is Design.DATED)


def test_a_series_run_backwards_has_the_opposite_label(patients):
    eyes = gather(patients)
    np.testing.assert_allclose(eyes.visits(~np.isnan(eyes.years), True).rates(), -eyes.rates(), atol=1e-9)


def test_variants_that_need_oct_run_only_on_eyes_that_have_it(patients):
    real, simulated = reproduce(Paper.RAPID_WORSENING, patients, seed=0, effort=0.03).tables
    assert [name for name in real.rows if name[0] == "V"] == ["V", "VC", "V2", "V3"]
    assert list(simulated.rows)[:8] == ["V", "VC", "VO", "VOC", "V2", "V2OC", "V3", "V3OC"]
    assert real.rows["Logistic on indices and age, 3 fields"][0].low > 0.5


def test_the_field_image_keeps_each_point_and_lays_the_disc_over_the_field_it_serves():
    td = np.where(np.isnan(normal(Pattern.P24_2, 60)), np.nan, np.arange(54.0))
    image = field_image(Pattern.P24_2, td)
    for (x, y), value in zip(GRIDS[Pattern.P24_2], td, strict=True):
        assert np.isnan(value) or image[(33 - y) // 6, (x + 33) // 6] == value
    assert image[:6].max() < 27 <= image[6:].min()

    values = {"rnfl_superior": 1, "rnfl_nasal": 2, "rnfl_inferior": 3, "rnfl_temporal": 4}
    quadrants, hours = scan_image(values | {f"rnfl_clock{hour}": hour for hour in range(1, 13)})
    top, bottom, nasal_field = (0, 5), (11, 5), (5, 0)
    assert [quadrants[cell] for cell in (top, bottom, nasal_field)] == [3, 1, 4]
    assert [hours[cell] for cell in (top, bottom, nasal_field)] == [6, 12, 9]


def test_the_10_2_network_learns_and_leans_on_the_centre(patients):
    first = reproduce(Paper.CENTRAL_FIELD, patients[:250], seed=0, effort=0.14)
    assert "simulated 10-2s" in first.title
    assert first.tables[0].rows[central.WITH][2].low > 0.3
    centre, _, outer, *_ = (row[0].value for row in first.tables[2].rows.values())
    assert centre > outer


def test_real_pairs_are_used_where_there_are_enough_and_a_seed_repeats_the_report(monkeypatch):
    people = clinic(150, 0, date(2020, 1, 1))
    monkeypatch.setattr(central, "FEWEST_REAL_PAIRS", 20)
    eyes = [(f"P{number}", eye) for number, both in enumerate(people) for eye in both]
    first, again = (reproduce(Paper.CENTRAL_FIELD, eyes, seed=0, effort=0.02).markdown() for _ in range(2))
    assert "real pairs" in first
    assert first == again


def healthy(pattern, day):
    points = tuple(np.nan_to_num(normal(pattern, 60)).tolist())
    return Exam(Eye.OD, day, pattern=pattern, sensitivity=points)


def test_a_pair_lies_within_30_days_and_both_tests_are_reliable():
    wide, ten_two = healthy(Pattern.P24_2, date(2020, 1, 1)), healthy(Pattern.P10_2, date(2020, 1, 31))
    others = replace(ten_two, values={"false_positive_pct": 21}), replace(ten_two, day=date(2020, 2, 1))
    pairs = real_pairs(eyes_with_fields([("P", History(Eye.OD, (wide, ten_two, *others)))], Pattern.P24_2))
    assert pairs.feature("Days between the tests").tolist() == [30]


def test_no_octopus_point_is_both_an_input_and_an_answer():
    numbered = tuple((normal(Pattern.G1, 60) + np.arange(61) / 10).tolist())
    exam = Exam(Eye.OD, date(2020, 1, 1), pattern=Pattern.G1, sensitivity=numbered)
    pairs = octopus_pairs(eyes_with_fields([("P", History(Eye.OD, (exam,)))], Pattern.G1))
    assert np.isfinite(pairs.central).sum() >= 4
    assert not np.isin(pairs.central, pairs.wide).any()


@pytest.mark.parametrize("paper", Paper)
def test_too_few_eyes_is_an_error_that_says_what_is_needed(paper, patients):
    with pytest.raises(IsopterError, match=r"at least 10 .* the data has 3"):
        reproduce(paper, patients[:3], seed=0)


@pytest.mark.parametrize("paper", [Paper.RAPID_WORSENING, Paper.CENTRAL_FIELD])
def test_a_cohort_with_an_empty_share_is_still_reported(paper, patients):
    few = [patient for patient in patients if share(patient[0]) is Share.TRAIN][:12]
    assert "nan" not in reproduce(paper, few, seed=0, effort=0.02).markdown()


def test_shapley_values_of_a_linear_model_are_its_terms():
    weights, cases = torch.tensor([[2.0], [0.0], [-1.0]]), torch.rand(5, 3)
    values = shapley_values(lambda inputs: inputs @ weights, cases, torch.zeros(1, 3), orders=2)
    assert torch.allclose(values, cases[..., None] * weights, atol=1e-6)


def test_auc_matches_scikit_learn_in_every_resample():
    random = np.random.default_rng(0)
    positive, resampling = random.random(80) < 0.3, Bootstrap(np.arange(80) // 2)
    score = (positive + random.normal(size=80)).round()
    expected = [roc_auc_score(positive, score, sample_weight=weights) for weights in resampling.weights[:5]]
    assert resampling.aucs(positive, score)[:5] == pytest.approx(expected)


def test_repeating_a_patients_tests_does_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=50)
    once, often = (figure(Bootstrap(np.arange(50).repeat(n)).means(values.repeat(n))) for n in (1, 9))
    assert often == pytest.approx(once)
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 50**0.5, rel=0.1)


def test_an_operating_point_never_splits_tied_scores():
    positive = np.array([True, True, False, False])
    assert operating_points(positive, np.array([3.0, 2.0, 2.0, 1.0])) == pytest.approx([0.5, 1, 0.8])
