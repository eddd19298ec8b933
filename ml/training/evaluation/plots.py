"""The report's ROC, calibration and error plots."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.metrics import roc_curve

from ml.training.evaluation.forecast import LAST_TEST, MODEL, Errors
from ml.training.evaluation.rapid import Risks

_RISK_BINS = (0.02, 0.05, 0.1, 0.2, 0.4)


def draw(errors: dict[str, Errors], risks: dict[str, Risks], path: Path) -> None:
    figure = Figure(figsize=(12, 9), layout="constrained")
    roc, calibration, points, md = figure.subplots(2, 2).ravel()
    roc.set(title="Rapid worsening: ROC", xlabel="1 - specificity", ylabel="Sensitivity")
    calibration.set(title="Rapid worsening: calibration", xlabel="Mean risk", ylabel="Share that was rapid")
    for axes in roc, calibration:
        axes.axline((0, 0), slope=1, color="lightgrey")
    for name, scored in risks.items():
        if 0 < scored.rapid.mean() < 1:
            roc.plot(*roc_curve(scored.rapid, scored.risk)[:2], label=name)
            bins = np.digitize(scored.risk, _RISK_BINS)
            full = [bins == number for number in np.unique(bins) if (bins == number).sum() >= 5]
            means = ([part[among].mean() for among in full] for part in (scored.risk, scored.rapid))
            calibration.plot(*means, "o-", label=name)

    for axes, what in (points, "Points"), (md, "MD"):
        axes.set(
            title=f"{what}: Isopter, and the last test (dashed)",
            xlabel="Years ahead",
            ylabel="Mean error, dB",
        )
    for name, error in errors.items():
        axes, year = points if name.startswith("Points") else md, np.ceil(error.years).clip(1)
        means_by_year = np.array([error.scores[year == ahead].mean(axis=0) for ahead in np.unique(year)])
        (line,) = axes.plot(np.unique(year), means_by_year[:, MODEL], "o-", label=name)
        axes.plot(np.unique(year), means_by_year[:, LAST_TEST], "--", color=line.get_color())
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    figure.savefig(path, dpi=90)
