"""Fits the parameters that ship in this package: `python -m ml.clinical.fitting DATA_DIR`."""

import csv
import itertools
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ml.clinical.events import IS_OUTER, ChangeLimits
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import general_height, indices
from ml.clinical.norms import LEVELS, years_past_reference
from ml.clinical.surface import TREND_TERMS, Floats, grid_basis

# Ridge penalties on the bumps, against one unit of weight for each place of the two grids.
_MEAN_PENALTY, _SPREAD_PENALTY = 0.3, 2.0
# Baseline pattern deviation is cut into these bands, in dB: narrow where most points lie.
_DEPTH_EDGES = (-20, -14, -9, -6, -4, -3, -2, -1, 0)


class Sample(NamedTuple):
    pattern: Pattern
    patients: NDArray[np.str_]
    ages: Floats
    sensitivity: Floats  # (tests, points)

    @classmethod
    def read(cls, path: Path, pattern: Pattern) -> "Sample":
        with path.open(newline="") as table:
            rows = list(csv.DictReader(table))
        points = [[float(row[f"s{n + 1}"] or "nan") for n in range(len(GRIDS[pattern]))] for row in rows]
        patients, ages = zip(*((row["patient_id"], float(row["age"])) for row in rows), strict=True)
        return cls(pattern, np.array(patients), np.array(ages), np.maximum(points, 0))

    @property
    def weights(self) -> Floats:
        """Each person counts once, however many tests they took."""
        _, person, tests = np.unique(self.patients, return_inverse=True, return_counts=True)
        return 1 / tests[person] / len(tests)


def _smooth(terms: list[Floats], values: list[Floats], penalty: float | None) -> tuple[Floats, float]:
    """One surface through both patterns' values, and the 10-2's step above it. No penalty: no bumps."""
    is_central = np.repeat([0, 1], [len(part) for part in terms])
    design = np.column_stack([np.vstack(terms), is_central])
    ridge = np.zeros(design.shape[1])
    ridge[TREND_TERMS:-1] = 1e12 if penalty is None else penalty
    solved = np.linalg.solve(design.T @ design + np.diag(ridge), design.T @ np.concatenate(values))
    return solved[:-1], float(solved[-1])


def fit_norms(wide: Sample, central: Sample) -> dict[str, Any]:
    """The contents of norms.json, from healthy 24-2 and 10-2 fields."""
    samples = wide, central
    seeing = [~np.isnan(grid_basis(sample.pattern)[:, 0]) for sample in samples]
    terms = [grid_basis(sample.pattern)[use] for sample, use in zip(samples, seeing, strict=True)]
    fields = [sample.sensitivity[:, use] for sample, use in zip(samples, seeing, strict=True)]
    years = [years_past_reference(sample.ages) for sample in samples]
    weights = [sample.weights for sample in samples]
    fitted: dict[str, Any] = {"surfaces": {}, **{sample.pattern: {} for sample in samples}}
    both = range(len(samples))

    def surface(name: str, values: list[Floats], penalty: float | None) -> list[Floats]:
        coefficients, step = _smooth(terms, values, penalty)
        fitted["surfaces"][name] = coefficients.round(6).tolist()
        fitted[wide.pattern][name], fitted[central.pattern][name] = 0.0, round(step, 6)
        return [terms[0] @ coefficients, terms[1] @ coefficients + step]

    slope = surface("slope", [np.polyfit(years[i], fields[i], 1, w=weights[i] ** 0.5)[0] for i in both], None)
    ageless = [fields[i] - np.outer(years[i], slope[i]) for i in both]
    mean = [weights[i] @ ageless[i] for i in both]
    hill = surface("mean", mean, _MEAN_PENALTY)
    for i, sample in enumerate(samples):
        places = np.array(GRIDS[sample.pattern])[seeing[i]]
        fitted[sample.pattern]["dents"] = np.column_stack([places, mean[i] - hill[i]]).round(3).tolist()
    td = [ageless[i] - mean[i] for i in both]
    pd = [part - general_height(part)[:, None] for part in td]
    for name, deviation in ("td", td), ("pd", pd):
        spread = [weights[i] @ (deviation[i] - weights[i] @ deviation[i]) ** 2 for i in both]
        log_sd = surface(f"log_{name}_sd", [np.log(part) / 2 for part in spread], _SPREAD_PENALTY)
        # A 0.5% limit needs thousands of values, so the places pool their standardised deviations.
        for i, sample in enumerate(samples):
            scores = deviation[i] / np.exp(log_sd[i])
            each = np.broadcast_to(weights[i][:, None], scores.shape)
            quantiles = np.quantile(scores, LEVELS, weights=each, method="inverted_cdf")
            fitted[sample.pattern][f"{name}_quantiles"] = quantiles.round(4).tolist()
    return fitted


def fit_change_limits(retest: Sample) -> ChangeLimits:
    """From stable eyes' 24-2 fields, with every two tests of an eye as the baseline of each of its others."""
    pd = indices(retest.pattern, retest.sensitivity, retest.ages).pd
    trios = [
        (first, second, later)
        for tests in (np.flatnonzero(retest.patients == patient) for patient in np.unique(retest.patients))
        for first, second in itertools.combinations(tests, 2)
        for later in tests
        if later not in (first, second)
    ]
    first_pd, second_pd, later_pd = pd[np.transpose(trios)]
    baseline = (first_pd + second_pd) / 2
    change = later_pd - baseline
    band = np.where(np.isnan(change), -1, np.digitize(baseline, _DEPTH_EDGES))
    bands = [band == n for n in range(len(_DEPTH_EDGES) + 1)]
    inner, outer = (
        [round(float(np.quantile(change[use & zone], 0.05)), 2) for use in bands]
        for zone in (~IS_OUTER, IS_OUTER)
    )
    return ChangeLimits([round(float(np.median(baseline[use])), 2) for use in bands], inner, outer)


def main(data: Path) -> None:
    wide, central = (Sample.read(data / f"healthy_{p}.csv", p) for p in (Pattern.P24_2, Pattern.P10_2))
    Path(__file__).with_name("norms.json").write_text(json.dumps(fit_norms(wide, central)) + "\n")
    limits = fit_change_limits(Sample.read(data / "retest_24-2.csv", Pattern.P24_2))
    Path(__file__).with_name("change_limits.json").write_text(json.dumps(limits._asdict()) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
