"""What reproducing a paper gives: tables of figures with bootstrap intervals, and the trained networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import save_model
from torch import nn

from ml.clinical.surface import Floats

RESAMPLES = 1000
OPERATING_POINTS = "Sensitivity", "Specificity", "Best F1"  # the columns that `operating_points` fills


class Figure(NamedTuple):
    """A statistic and its 95% interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return "-" if np.isnan(self.value) else "{:{s}} ({:{s}}, {:{s}})".format(*self, s=spec)


Cell = Figure | float | int | str


class Table(NamedTuple):
    title: str
    columns: Sequence[str]  # the first names the rows
    rows: Mapping[str, Sequence[Cell]]
    decimals: int = 2

    def markdown(self) -> str:
        def text(cell: Cell) -> str:
            return str(cell) if isinstance(cell, str | int) else format(cell, f".{self.decimals}f")

        rows = [self.columns, ["---"] * len(self.columns)]
        rows += [[name, *map(text, cells)] for name, cells in self.rows.items()]
        return "\n".join([f"### {self.title}", "", *(f"| {' | '.join(row)} |" for row in rows)])


@dataclass
class Reproduction:
    title: str
    tables: list[Table]
    networks: dict[str, nn.Module]  # keyed by file name

    def markdown(self) -> str:
        return "\n\n".join([f"## {self.title}", *(table.markdown() for table in self.tables)]) + "\n"

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.md").write_text(self.markdown(), encoding="utf-8")
        for name, network in self.networks.items():
            save_model(network, str(folder / f"{name}.safetensors"))


class Bootstrap:
    """Resamples whole patients, whose eyes and tests are not independent. Figures share the resamples."""

    def __init__(self, patients: Sequence[str] | NDArray[np.str_]) -> None:
        names, patient = np.unique(patients, return_inverse=True)
        draws = np.random.default_rng(0).multinomial(len(names), [1 / len(names)] * len(names), RESAMPLES)
        # (1 + RESAMPLES, cases): how often each case is drawn; the first row is the sample itself.
        self.weights: Floats = np.vstack([np.ones(len(names)), draws])[:, patient]

    def means(self, values: NDArray[Any], among: NDArray[np.bool_] | bool = True) -> Floats:
        """(1 + RESAMPLES, ...) means over the cases; NaN where none was drawn."""
        weights = self.weights * among
        with np.errstate(invalid="ignore"):
            means: Floats = (weights / weights.sum(axis=1, keepdims=True)) @ values
        return means

    def r2s(self, truth: Floats, guess: Floats, among: NDArray[np.bool_] | bool = True) -> Floats:
        variance = self.means(truth**2, among) - self.means(truth, among) ** 2
        return 1 - self.means((guess - truth) ** 2, among) / np.where(variance > 1e-9, variance, np.nan)

    def aucs(
        self, positive: NDArray[np.bool_], score: Floats, among: NDArray[np.bool_] | bool = True
    ) -> Floats:
        """The chance that a positive case outscores a negative one, with ties as half."""
        yes, no = positive & among, ~positive & among
        if np.isnan(score[yes | no]).any():
            return np.full(len(self.weights), np.nan)
        order, first = np.argsort(score[no]), self.weights[:, yes]
        below = np.pad(self.weights[:, no][:, order].cumsum(axis=1), ((0, 0), (1, 0)))
        under, up_to = (np.searchsorted(score[no][order], score[yes], side) for side in ("left", "right"))
        wins, pairs = first * (below[:, under] + below[:, up_to]) / 2, first.sum(axis=1) * below[:, -1]
        aucs: Floats = wins.sum(axis=1) / np.where(pairs > 0, pairs, np.nan)
        return aucs


def figure(resampled: Floats) -> Figure:
    """From a statistic's value in the sample, followed by its values in the resamples."""
    if np.isnan(resampled[0]):
        return Figure(np.nan, np.nan, np.nan)
    low, high = np.nanquantile(resampled[1:], [0.025, 0.975])
    return Figure(float(resampled[0]), float(low), float(high))


def operating_points(positive: NDArray[np.bool_], score: Floats) -> list[float]:
    """Sensitivity and specificity at the best Youden index, then the best F1, as the papers report them."""
    order = np.argsort(-score)
    last_of_tie = np.append(np.diff(score[order]) < 0, True)
    found, alerts = np.cumsum(positive[order])[last_of_tie], np.flatnonzero(last_of_tie) + 1
    sensitivity = found / max(positive.sum(), 1)
    specificity = 1 - (alerts - found) / max((~positive).sum(), 1)
    best = np.argmax(sensitivity + specificity)
    return [sensitivity[best], specificity[best], np.max(2 * found / (alerts + positive.sum()))]
