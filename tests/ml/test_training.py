"""Training on a small simulated clinic, through the commands that a hospital would use."""

import csv
from datetime import date

import numpy as np
import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from gateway.settings import Settings
from gateway.store import model_bundles
from gateway.store.database import Database
from isopter.cli import app
from ml.assess import assess
from ml.clinical.grids import Pattern
from ml.errors import IsopterError
from ml.models.bundle import WEIGHTS, BundleError, ModelBundle, read_files, write_files
from ml.simulate import clinic, cohort, fields
from ml.training import cases, central_cases
from ml.training.evaluation import evaluate
from ml.training.split import Share, share
from ml.training.train import train
from tests.ml.eyes import field, history, indices, reading, stable

EFFORT = 0.004


def isopter(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def patients():
    rng = np.random.default_rng(3)
    histories = cohort.histories(rng, fields.draw(rng, 80), fields.schedule(rng, 80, 6))
    return [(f"P{number}", eye) for number, eye in enumerate(histories)]


@pytest.fixture(scope="module")
def table(patients, tmp_path_factory):
    path = tmp_path_factory.mktemp("clinic") / "fields.csv"
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(
            ["patient_id", "eye", "date", "birth_date", "pattern", *(f"s{n}" for n in range(1, 55))]
        )
        for patient, eye in patients:
            rows.writerows(
                [patient, e.eye, e.day, eye.birth_date, e.pattern, *e.sensitivity] for e in eye.exams
            )
    return path


@pytest.fixture(scope="module")
def tuned(table):
    folder = table.parent / "bundle"
    isopter("train", table, "--out", folder, "--fine-tune", "shipped", "--effort", EFFORT)
    return folder


def test_fine_tuning_writes_a_new_bundle_that_says_where_it_came_from(tuned, bundle, patients):
    provenance = ModelBundle.load(tuned).manifest.provenance
    assert provenance.tuned_from == bundle.version != ModelBundle.load(tuned).version
    assert provenance.trained_on.patients == sum(share(patient) is Share.TRAIN for patient, _ in patients)
    assert not provenance.central_validated


def test_training_is_seeded_and_never_reads_the_test_patients(tuned, bundle, patients):
    others = [(name, history(stable(6, 20)) if share(name) is Share.TEST else eye) for name, eye in patients]
    assert train(others[::-1], 0, EFFORT, bundle) == read_files(tuned)


def test_real_pairs_among_the_validation_patients_lift_the_preliminary_mark(bundle):
    eyes = [eye for patient in clinic(60, 2, date(2026, 6, 1)) for eye in patient]
    paired = [eye for eye in eyes if any(exam.pattern is Pattern.P10_2 for exam in eye.exams)]
    names = [name for name in map(str, range(999)) if share(name) is Share.VALIDATION]
    training = [name for name in map(str, range(999)) if share(name) is Share.TRAIN]
    patients = [*zip(names, (paired * 20)[:20], strict=False), *zip(training, eyes[:50], strict=False)]
    provenance = ModelBundle.from_files(train(patients, 0, EFFORT, bundle)).manifest.provenance
    assert provenance.validated_on.central_pairs >= 50
    assert provenance.central_validated


def test_a_clinic_with_md_alone_and_no_ages_can_train_from_scratch_and_evaluate(tmp_path):
    rng = np.random.default_rng(0)
    series = [[indices(year, rng.normal(-3 - 0.5 * year, 0.5)) for year in range(6)] for _ in range(70)]
    patients = [(str(number), history(exams, birth_date=None)) for number, exams in enumerate(series)]
    trained = ModelBundle.from_files(train(patients, 0, 0.01))
    assert assess([history([indices(0, -3.0)])], trained)[0].md_rate.estimate < -0.2
    assert "MD from 3 fields" in evaluate(patients[:10], trained, tmp_path, effort=EFFORT)


def test_too_few_eyes_are_refused(patients):
    with pytest.raises(IsopterError, match="at least 50 eyes"):
        train(patients[:30])


def test_a_case_holds_nothing_that_was_measured_after_it():
    later = [reading(1.2, iop=30, rnfl_mean=60), field(1.2, pattern=Pattern.P10_2)]
    (course,) = cases.courses([("P", history([*stable(6), *later]))])
    case = cases.cut(course, range(3))
    assert (case.chosen.others, case.chosen.scans, case.chosen.ten_twos) == ([], [], [])
    assert cases.answers([case]).years[0, :3] == pytest.approx([0.5, 1, 1.5], abs=0.01)


@pytest.mark.parametrize(("days", "pairs"), [(-30, 1), (30, 1), (31, 0)])
def test_a_pair_is_a_10_2_within_30_days_which_the_input_never_holds(days, pairs):
    ten_two = field(1, pattern=Pattern.P10_2)
    ten_two = replace(ten_two, day=date.fromordinal(ten_two.day.toordinal() + days))
    found = central_cases.real_pairs(cases.courses([("P", history([*stable(4), ten_two]))]))
    assert [(case.chosen.ten_twos, tuple(case.sensitivity)) for case in found] == [
        ([], ten_two.sensitivity)
    ] * pairs


def test_evaluation_scores_the_test_patients_and_draws_plots(table, tuned, patients, tmp_path):
    tested = sorted(patient for patient, _ in patients if share(patient) is Share.TEST)
    assert isopter("evaluate", table, "--list-patients").split() == tested
    report = isopter("evaluate", table, "--bundle", tuned, "--out", tmp_path, "--effort", EFFORT)
    assert f"{len(tested)} patients" in report
    assert all(
        words in report for words in ("Points from 3 fields", "Rapid worsening", "hidden", "Flags per 100")
    )
    assert (tmp_path / "report.md").read_text().strip() == report.strip()
    assert (tmp_path / "plots.png").read_bytes().startswith(b"\x89PNG")


def test_bundles_are_activated_listed_and_rolled_back_and_a_corrupt_one_is_refused(
    tuned, tmp_path, monkeypatch
):
    monkeypatch.setenv("ISOPTER_DATA_DIR", str(tmp_path))
    db, version = Database.open(Settings(data_dir=tmp_path)), ModelBundle.load(tuned).version
    isopter("models", "activate", tuned)
    assert f"* {version}" in isopter("models", "list")

    write_files(read_files(tuned) | {WEIGHTS: b"cut short"}, tmp_path / "broken")
    with pytest.raises(BundleError):
        isopter("models", "activate", tmp_path / "broken")
    assert (model_bundles.active(db), model_bundles.listing(db)) == (version, [version])

    isopter("models", "rollback")
    assert model_bundles.active(db) is None
    isopter("models", "activate", version)
    assert model_bundles.active(db) == version
    db.close()
