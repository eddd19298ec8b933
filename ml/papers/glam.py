"""GLAM's protocol: predict the least-squares MD and VFI slopes of the very fields that are put in."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.stats import spearmanr
from sklearn.linear_model import Ridge

from ml.clinical.surface import Floats
from ml.papers.cohort import Patient, require
from ml.papers.glam_network import BRANCHES, FAST_DB_A_YEAR, Design, Glam, Rates
from ml.papers.glam_series import Eyes, gather
from ml.papers.learning import Schedule, fit
from ml.training.figures import Bootstrap, Cell, Reproduction, Table, figure, operating_points
from ml.training.split import Share, share

WIDTH = 48
PUBLISHED = "GLAM, trained by the paper's recipe"
_PUBLISHED_SCHEDULE, _PUBLISHED_DROPOUT = Schedule(60, 3e-4), 0.3
# Series redrawn in every epoch never repeat, so they need neither dropout nor an early stop.
_REDRAWN_SCHEDULE = Schedule(120, 2e-3, patience=120, warm_up=10)
_THRESHOLDS = (-0.5, FAST_DB_A_YEAR, -2.0)
_Z_90 = 1.645


def reproduce(patients: Sequence[Patient], seed: int, effort: float) -> Reproduction:
    eyes = gather(patients)
    shares = np.array([share(patient) for patient in eyes.patients])
    train, validation, test = (eyes.take(shares == part) for part in Share)
    require(min(len(part.patients) for part in (train, validation, test)), "eyes in each share of its split")
    networks = _train(train, validation, seed, effort)
    answers = {name: _predict(network, test) for name, network in networks.items()}
    guesses = _baselines(train, test) | {name: answer.mean.numpy() for name, answer in answers.items()}
    sizes = ", ".join(f"{len(part.patients):,}" for part in (train, validation, test))
    tables = [
        _errors(test, guesses),
        _detection(test, guesses),
        _uncertainty(test, answers),
        _attention(test, answers[Design.FULL]),
        _foresight(train, test, networks),
    ]
    files = {design.name.lower(): networks[design] for design in Design}
    return Reproduction(f"GLAM: {sizes} eyes to train, validate and test", tables, {**files})


def _train(train: Eyes, validation: Eyes, seed: int, effort: float) -> dict[str, Glam]:
    torch.manual_seed(seed)
    published, examples = Glam(Design.FULL, WIDTH, _PUBLISHED_DROPOUT), train.examples()
    schedule = _PUBLISHED_SCHEDULE.scaled(effort)
    fit(published, published.loss, lambda: examples, validation.examples(), schedule)

    def on_redrawn_series(design: Design) -> Glam:
        torch.manual_seed(seed)
        network, random = Glam(design, WIDTH, dropout=0.0), np.random.default_rng(seed)
        schedule = _REDRAWN_SCHEDULE.scaled(effort)
        fit(network, network.loss, lambda: train.redrawn(random).examples(), validation.examples(), schedule)
        return network

    return {PUBLISHED: published} | {str(design): on_redrawn_series(design) for design in Design}


@torch.no_grad()
def _predict(network: Glam, eyes: Eyes) -> Rates:
    rates: Rates = network(*eyes.inputs())
    return rates


def _baselines(train: Eyes, test: Eyes) -> dict[str, Floats]:
    step = np.nanmax(test.years, axis=1, keepdims=True) / (test.tests[:, None] - 1)
    even = np.where(np.isnan(test.years), np.nan, np.arange(test.years.shape[1]) * step)
    return {
        "Naive (training mean)": np.tile(train.rates().mean(axis=0), (len(test.patients), 1)),
        "Ridge on baseline MD": Ridge(alpha=1.0).fit(train.md[:, :1], train.rates()).predict(test.md[:, :1]),
        "Plain regression": test.rates(),
        "Plain regression, tests assumed evenly spaced": test._replace(years=even).rates(),
    }


def _errors(test: Eyes, guesses: dict[str, Floats]) -> Table:
    truth, resampling = test.rates(), Bootstrap(test.patients)
    rows: dict[str, Sequence[Cell]] = {}
    for name, guess in guesses.items():
        md, vfi = (guess - truth).T
        statistics = [resampling.means(abs(md)), resampling.means(md**2) ** 0.5]
        statistics += [resampling.r2s(truth[:, 0], guess[:, 0]), resampling.means(abs(vfi))]
        rows[name] = [figure(statistic) for statistic in statistics]
    return Table("Rates, a year", ["Model", "MD MAE, dB", "MD RMSE, dB", "MD R2", "VFI MAE, %"], rows, 3)


def _detection(test: Eyes, guesses: dict[str, Floats]) -> Table:
    truth, resampling = test.rates()[:, 0], Bootstrap(test.patients)
    rows: dict[str, Sequence[Cell]] = {}
    for name, guess in guesses.items():
        aucs = [figure(resampling.aucs(truth < limit, -guess[:, 0])) for limit in _THRESHOLDS]
        rows[name] = [*aucs, *operating_points(truth < FAST_DB_A_YEAR, -guess[:, 0])[:2]]
    columns = [f"AUC at {limit:g} dB/y ({(truth < limit).sum()} eyes)" for limit in _THRESHOLDS]
    return Table("Fast progressors", ["Model", *columns, "Sensitivity at -1", "Specificity at -1"], rows, 3)


def _uncertainty(test: Eyes, answers: dict[str, Rates]) -> Table:
    resampling = Bootstrap(test.patients)
    rows: dict[str, Sequence[Cell]] = {}
    for name in PUBLISHED, Design.FULL, Design.DATED:
        error = abs(answers[name].mean[:, 0].numpy() - test.rates()[:, 0])
        sd = (answers[name].log_variance[:, 0] / 2).exp().numpy()
        rows[name] = [figure(resampling.means(error <= _Z_90 * sd)), float(spearmanr(sd, error).statistic)]
    columns = ["Model", "Coverage", "Rank correlation of SD and error"]
    return Table("90% intervals of the MD rate", columns, rows)


def _attention(test: Eyes, answer: Rates) -> Table:
    fast, resampling = test.rates()[:, 0] < FAST_DB_A_YEAR, Bootstrap(test.patients)
    rows = {
        branch.capitalize(): [figure(resampling.means(weight, among)) for among in (True, fast, ~fast)]
        for branch, weight in zip(BRANCHES, answer.attention.numpy().T, strict=True)
    }
    return Table("Attention weights", ["Branch", "All eyes", "Fast", "Slow"], rows)


def _foresight(train: Eyes, test: Eyes, networks: dict[str, Glam]) -> Table:
    """What a clinic asks, and the paper does not: from the first three tests, the rate still to come."""
    test = test.take(test.tests >= 5)
    first = np.arange(test.years.shape[1]) < 3
    early, whole = test.visits(np.broadcast_to(first, test.years.shape)), test.rates()[:, 0]
    median = np.full(len(whole), np.median(train.rates()[:, 0]))
    guesses: dict[str, Floats] = {"Training median": median, "Plain regression": early.rates()[:, 0]}
    rows: dict[str, Sequence[Cell]] = {}
    if len(whole):
        for design in Design.FULL, Design.DATED:
            guesses[design] = _predict(networks[design], early).mean[:, 0].numpy()
        resampling = Bootstrap(test.patients)
        rows = {name: [figure(resampling.means(abs(guess - whole)))] for name, guess in guesses.items()}
    title = f"From the first three tests, the slope of all five or more ({len(whole)} eyes)"
    return Table(title, ["Model", "MD MAE, dB/y"], rows)
