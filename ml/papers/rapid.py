"""The rapid-worsening protocol: eight sets of inputs and logistic baselines, on patients not trained on."""

import math
from collections.abc import Sequence
from datetime import date
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from torch import nn

from ml.clinical.surface import Floats
from ml.papers import rapid_inputs
from ml.papers.cohort import FEWEST_CASES, Patient, require
from ml.papers.learning import Schedule, fit, rows, standardised
from ml.papers.rapid_inputs import MOST_FIELDS, RAPID_DB_A_YEAR, VARIANTS, Cohort, Variant
from ml.papers.rapid_network import VisionTransformer
from ml.simulate import clinic
from ml.training.figures import (
    OPERATING_POINTS,
    Bootstrap,
    Cell,
    Reproduction,
    Table,
    figure,
    operating_points,
)
from ml.training.split import FOLDS, Share, fold, share

SIMULATED_PATIENTS = 2962  # as many as the paper's
_SCHEDULE = Schedule(30, 5e-4, weight_decay=0.05, patience=10, warm_up=2)
_CROSS_VALIDATE_UNDER = 2000  # eyes: a smaller cohort leaves too few rapid ones in a single test share


class Split(NamedTuple):
    train: NDArray[np.bool_]
    validation: NDArray[np.bool_]
    test: NDArray[np.bool_]


class Scores(NamedTuple):
    fields: int
    risk: Floats  # NaN for an eye that was never in a test share


def reproduce(patients: Sequence[Patient], seed: int, effort: float) -> Reproduction:
    real, scanned = rapid_inputs.humphrey_eyes(patients), rapid_inputs.scanned_eyes(patients)
    require(len(real), "eyes with five 24-2 fields and their points")
    people = clinic(max(math.ceil(SIMULATED_PATIENTS * effort), 50), seed, date(2020, 1, 1))
    named = ((f"SIM{number}", eye) for number, eyes in enumerate(people) for eye in eyes)
    simulated = rapid_inputs.scanned_eyes(named)
    cohorts = [
        ("real", "Real 24-2 series", real, [variant for variant in VARIANTS if not variant.oct]),
        ("scanned", "Real series with a baseline OCT", scanned, VARIANTS),
        ("simulated", "Simulated series", simulated, VARIANTS),
    ]
    tables = []
    networks: dict[str, nn.Module] = {}
    for key, title, eyes, variants in cohorts:
        if len(eyes) < FEWEST_CASES:
            continue
        cohort = rapid_inputs.cohort_of(eyes)
        splits, scores = _splits(cohort), {}
        for variant in variants:
            torch.manual_seed(seed)
            risk, networks[f"{key}_{variant.name}"] = _transformer(cohort, variant, splits, effort)
            scores[variant.name] = Scores(variant.fields, risk)
        how = f"{FOLDS}-fold cross-validation" if len(splits) > 1 else "one test share"
        tables.append(_table(f"{title}, by {how}", cohort, scores | _baselines(cohort, splits)))
    return Reproduction("Rapid worsening", tables, networks)


def _splits(cohort: Cohort) -> list[Split]:
    shares = np.array([share(patient) for patient in cohort.patients])
    if len(shares) >= _CROSS_VALIDATE_UNDER:
        return [Split(*(shares == part for part in Share))]
    folds, validating = np.array([fold(patient) for patient in cohort.patients]), shares == Share.VALIDATION
    return [
        Split((folds != n) & ~validating, (folds != n) & validating, folds == n) for n in np.unique(folds)
    ]


def _ranks(odds: Floats) -> Floats:
    """A fold with many rapid eyes was trained on few, so pooling raw odds would bias the AUC down."""
    ranks: Floats = rankdata(odds) / (len(odds) + 1)
    return ranks


def _transformer(
    cohort: Cohort, variant: Variant, splits: list[Split], effort: float
) -> tuple[Floats, VisionTransformer]:
    """Each test eye's rank by risk, and the last split's network."""
    risk = np.full(len(cohort.patients), np.nan)
    for split in splits:
        examples = cohort.examples(variant, split.train)
        network = VisionTransformer(*(part.shape[1] for part in examples[:3]))
        training, validation, test = (rows(examples, part) for part in split)
        fit(network, network.loss, training.copy, validation, _SCHEDULE.scaled(effort))
        with torch.no_grad():
            risk[split.test] = _ranks(network(*test[:3]).numpy())
    return risk, network


def _logistic(values: Floats, rapid: NDArray[np.bool_], splits: list[Split]) -> Floats:
    risk = np.full(len(rapid), np.nan)
    for split in splits:
        known = split.train | split.validation
        scores, risk[split.test] = standardised(values, known), 0.5
        if len(set(rapid[known])) == 2:
            model = LogisticRegression(max_iter=2000).fit(scores[known], rapid[known])
            risk[split.test] = _ranks(model.decision_function(scores[split.test]))
    return risk


def _baselines(cohort: Cohort, splits: list[Split]) -> dict[str, Scores]:
    """The paper's, on the points; and a plainer one on MD, PSD, the gaps between tests and age."""
    eyes, rapid, scores = len(cohort.patients), cohort.slope < RAPID_DB_A_YEAR, {}
    for kind, inputs, ages in ("points", cohort.fields, 0), ("indices and age", cohort.indices, 1):
        for fields in range(1, MOST_FIELDS + 1):
            values = np.hstack([inputs[:, :fields].reshape(eyes, -1), cohort.clinical[:, :ages]])
            name = f"Logistic on {kind}, {fields} field{'s' * (fields > 1)}"
            scores[name] = Scores(fields, _logistic(values, rapid, splits))
    return scores


def _table(title: str, cohort: Cohort, scores: dict[str, Scores]) -> Table:
    tested = ~np.isnan(scores["V"].risk)
    rapid, resampling = cohort.slope[tested] < RAPID_DB_A_YEAR, Bootstrap(cohort.patients[tested])
    one_field = resampling.aucs(rapid, scores["V"].risk[tested])
    lines: dict[str, Sequence[Cell]] = {}
    for name, (fields, all_risk) in scores.items():
        risk, later = all_risk[tested], cohort.later_slope[tested, fields - 1]
        aucs = resampling.aucs(rapid, risk)
        unseen = resampling.aucs(later < RAPID_DB_A_YEAR, risk, ~np.isnan(later))
        gain = "-" if name == "V" else figure(aucs - one_field)
        lines[name] = [figure(aucs), gain, figure(unseen), *operating_points(rapid, risk)]
    columns = ["Model", "AUC", "Gain over V", "AUC, label from unseen tests", *OPERATING_POINTS]
    return Table(f"{title}: {rapid.sum()} rapid of {len(rapid):,} eyes tested", columns, lines)
