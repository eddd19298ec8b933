"""The 10-2 paper's protocol: three folds by patient, with and without the nine features, and attributions."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.linear_model import Ridge
from sklearn.model_selection import GroupKFold
from torch import Tensor, nn

from ml.clinical.grids import Pattern
from ml.clinical.staging import stage_by_md
from ml.clinical.surface import Floats
from ml.models.places import CENTRE, WIDE, averaging, distances
from ml.papers.central_network import FEATURES, POINTS, CentralNetwork
from ml.papers.central_pairs import Pairs, eyes_with_fields, octopus_pairs, real_pairs, simulated_pairs
from ml.papers.cohort import Patient, require
from ml.papers.learning import Schedule, fit, rows, standardised, tensor
from ml.training.figures import Bootstrap, Cell, Reproduction, Table, figure
from ml.training.split import Share, share

WITH, WITHOUT = "With the nine features", "Without them"
FEWEST_REAL_PAIRS = 200
_FOLDS, _EXPLAINED, _ORDERS = 3, 100, 16
_SCHEDULE = Schedule(50, 3e-3, weight_decay=0.05, warm_up=2, batch=128)
_INTERPOLATION = averaging((distances(CENTRE, WIDE) + 1e-3) ** -3.0)


def reproduce(patients: Sequence[Patient], seed: int, effort: float) -> Reproduction:
    eyes = eyes_with_fields(patients, Pattern.P24_2)
    require(len({eye.patient for eye in eyes}), "patients with a 24-2 and its points")
    pairs, kind = real_pairs(eyes), "real pairs"
    if pairs is None or len(pairs.patients) < FEWEST_REAL_PAIRS:
        pairs, kind = simulated_pairs(eyes, seed), "real 24-2s with simulated 10-2s"
    assert pairs is not None
    octopus = octopus_pairs(eyes_with_fields(patients, Pattern.G1))
    # Octopus fields ride along as further rows that no fold trains on.
    everything = Pairs._make(map(np.concatenate, zip(pairs, octopus, strict=True))) if octopus else pairs
    paired = np.arange(len(everything.patients)) < len(pairs.patients)
    validating = np.array([share(patient) is Share.VALIDATION for patient in everything.patients])

    guesses: dict[str, Floats] = defaultdict(lambda: np.zeros(everything.central.shape))
    networks: dict[str, nn.Module] = {}
    importance, explained = [], []
    for fold, (known, test) in enumerate(GroupKFold(_FOLDS).split(pairs.wide, groups=pairs.patients)):
        torch.manual_seed(seed + fold)
        fitted_on = np.isin(np.arange(len(paired)), known)
        inputs = tensor(np.hstack([everything.wide, standardised(everything.features, fitted_on)]))
        trained = _train(inputs, everything.central, fitted_on, validating, effort)
        networks |= {f"with_features_{fold}": trained[WITH], f"without_features_{fold}": trained[WITHOUT]}
        for name, guess in _predict(trained, inputs, everything, fitted_on).items():
            guesses[name][test] = guess[test]
            guesses[name][~paired] += guess[~paired] / _FOLDS
        chosen = np.random.default_rng(seed).permutation(test)[: math.ceil(_EXPLAINED * effort)]
        shares = shapley_values(trained[WITH], inputs[chosen], inputs[known], _ORDERS)
        importance.append(shares.abs().mean(dim=2))
        explained += chosen.tolist()

    own = {name: guess[paired] for name, guess in guesses.items()}
    tables = [_accuracy(pairs, own), _by_severity(pairs, own[WITH])]
    tables.append(_attributions(pairs.patients[explained], torch.cat(importance).numpy()))
    if octopus:
        tables.append(_on_octopus(octopus, {name: guess[~paired] for name, guess in guesses.items()}))
    counts = f"{len(pairs.patients):,} {kind}, of {len(set(pairs.patients)):,} patients"
    return Reproduction(f"The 10-2 from the 24-2: {counts}", tables, networks)


def _train(
    inputs: Tensor, central: Floats, known: NDArray[np.bool_], validating: NDArray[np.bool_], effort: float
) -> dict[str, CentralNetwork]:
    examples = inputs, tensor(central)
    training, validation = rows(examples, known & ~validating), rows(examples, known & validating)
    networks = {WITH: CentralNetwork(with_features=True), WITHOUT: CentralNetwork(with_features=False)}
    for network in networks.values():
        fit(network, network.loss, training.copy, validation, _SCHEDULE.scaled(effort))
    return networks


@torch.no_grad()
def _predict(
    networks: dict[str, CentralNetwork], inputs: Tensor, pairs: Pairs, known: NDArray[np.bool_]
) -> dict[str, Floats]:
    return {name: network(inputs).numpy() for name, network in networks.items()} | {
        "Ridge on the 52 points": Ridge().fit(pairs.wide[known], pairs.central[known]).predict(pairs.wide),
        "Interpolation": pairs.wide @ _INTERPOLATION,
    }


def _figures(
    resampling: Bootstrap, truth: Floats, guess: Floats, among: NDArray[np.bool_] | bool
) -> list[Cell]:
    """MAE, RMSE and R2, each taken point by point and then averaged, as in the paper."""
    mae, mse = resampling.means(abs(guess - truth), among), resampling.means((guess - truth) ** 2, among)
    return [figure(part.mean(axis=1)) for part in (mae, mse**0.5, resampling.r2s(truth, guess, among))]


def _accuracy(pairs: Pairs, guesses: dict[str, Floats]) -> Table:
    resampling = Bootstrap(pairs.patients)
    errors = {
        name: resampling.means(abs(guess - pairs.central).mean(axis=1)) for name, guess in guesses.items()
    }
    lines: dict[str, Sequence[Cell]] = {
        name: [
            *_figures(resampling, pairs.central, guess, True),
            "-" if name == WITH else figure(errors[name] - errors[WITH]),
        ]
        for name, guess in guesses.items()
    }
    return Table("All 68 points", ["Model", "MAE, dB", "RMSE, dB", "R2", "MAE over the first row's"], lines)


def _by_severity(pairs: Pairs, guess: Floats) -> Table:
    resampling, stages = Bootstrap(pairs.patients), stage_by_md(pairs.feature("MD"))
    lines: dict[str, Sequence[Cell]] = {
        name: [int((stages == stage).sum()), *_figures(resampling, pairs.central, guess, stages == stage)]
        for stage, name in enumerate(["Mild, -6 dB or better", "Moderate", "Severe, under -12 dB"])
    }
    columns = ["24-2 MD", "Pairs", "MAE, dB", "RMSE, dB", "R2"]
    return Table("By severity, with the nine features", columns, lines)


def _attributions(patients: NDArray[np.str_], importance: Floats) -> Table:
    eccentricity, resampling = np.hypot(*WIDE.T), Bootstrap(patients)
    rings = {
        "Each of the central 4 points": eccentricity < 6,
        "Each of the other 8 within 10 degrees": (eccentricity > 6) & (eccentricity < 10),
        "Each of the outer 40": eccentricity > 10,
    }
    columns = {name: importance[:, :POINTS][:, ring].mean(axis=1) for name, ring in rings.items()}
    features = zip(FEATURES, importance[:, POINTS:].T, strict=True)
    columns |= dict(sorted(features, key=lambda feature: -feature[1].mean()))
    lines = {name: [figure(resampling.means(each))] for name, each in columns.items()}
    return Table("Attributions", ["Input", "Mean absolute Shapley value at a 10-2 point, dB"], lines, 3)


def _on_octopus(octopus: Pairs, guesses: dict[str, Floats]) -> Table:
    resampling = Bootstrap(octopus.patients)
    errors = {name: np.nanmean(abs(guess - octopus.central), axis=1) for name, guess in guesses.items()}
    lines = {name: [figure(resampling.means(error))] for name, error in errors.items()}
    title = f"Real central points of {len(octopus.patients):,} Octopus G1 fields"
    return Table(title, ["Model", "MAE, dB"], lines)


@torch.no_grad()
def shapley_values(
    model: Callable[[Tensor], Tensor], cases: Tensor, background: Tensor, orders: int
) -> Tensor:
    """(cases, inputs, outputs): each input's share of the difference from the background's mean output.

    It samples orders of the inputs (Strumbelj and Kononenko 2014).
    """
    count, inputs = cases.shape
    shares = []
    for _ in range(orders):
        turn = torch.rand(count, inputs).argsort(dim=1)  # when each input takes the case's own value
        start = background[torch.randint(len(background), (count,))]
        walk = torch.where(turn[:, None] < torch.arange(inputs + 1)[:, None], cases[:, None], start[:, None])
        steps = model(walk.flatten(0, 1)).view(count, inputs + 1, -1).diff(dim=1)
        shares.append(steps.take_along_dim(turn[..., None], dim=1))
    return torch.stack(shares).mean(dim=0)
