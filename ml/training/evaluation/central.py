"""The predicted 10-2, against real central points that the model was not shown."""

from collections.abc import Iterator

import numpy as np

from ml.assess import assess
from ml.models.bundle import ModelBundle
from ml.models.encode import encode
from ml.models.places import CENTRE, WIDE, central_normal, distances
from ml.selection import has_points
from ml.training import central_cases
from ml.training.cases import Course
from ml.training.central_cases import CentralCase
from ml.training.evaluation.groups import subgroups
from ml.training.figures import Bootstrap, Cell, Table, figure
from ml.training.tables import points_only


def _table(title: str, cases: list[tuple[str, CentralCase]], bundle: ModelBundle) -> Table:
    histories = [case.chosen.history for _, case in cases]
    assessments, truth = assess(histories, bundle), np.array([case.sensitivity for _, case in cases])
    fields = [found.central_field.sensitivity for found in assessments if found.central_field]
    estimate, low, high = np.array([[part.estimate, part.low, part.high] for part in fields]).swapaxes(0, 1)

    # The baseline: the mean deviation of the two nearest points of the last field, in the same hemifield.
    batch = encode([case.chosen for _, case in cases])
    last = np.cumsum(np.bincount(batch.fields.eye)) - 1
    apart = distances(CENTRE, WIDE) + 100 * (1 - batch.fields.measured[last, None])
    nearest = np.take_along_axis(batch.fields.td[last, None], apart.argsort(kind="stable")[..., :2], axis=2)
    neighbours = (nearest.mean(axis=2) + central_normal(batch.eyes.age)).clip(0)
    neighbours = (neighbours + np.nanmedian(truth - neighbours)).clip(0)

    covered = np.where(np.isnan(truth), np.nan, (low <= truth) & (truth <= high))
    scores = np.nanmean([np.abs(estimate - truth), np.abs(neighbours - truth), covered], axis=2).T
    resampling = Bootstrap([patient for patient, _ in cases])
    rows: dict[str, list[Cell]] = {}
    for group, among in ({"All": np.ones(len(cases), bool)} | subgroups(histories, assessments)).items():
        model, plain, coverage = resampling.means(scores, among).T
        rows[group] = [int(among.sum()), model[0], plain[0], figure(model / plain), f"{coverage[0]:.1%}"]
    return Table(title, ["Eyes", "Fields", "Isopter", "Neighbours", "Ratio", "Coverage"], dict(rows))


def tables(wide: list[Course], g1: list[Course], bundle: ModelBundle) -> Iterator[Table]:
    pointed = [course for course in points_only(wide) if has_points(course.chosen.fields[0])]
    for title, eyes, make in (
        ("The four central points of a 24-2, hidden", pointed, central_cases.hidden_centres),
        ("The four innermost points of an Octopus G1, hidden", g1, central_cases.hidden_centres),
        ("A real 10-2, from the 24-2 within 30 days of it", pointed, central_cases.real_pairs),
    ):
        cases = [
            (eye.patient, case)
            for eye in eyes
            for case in make([eye])
            if not np.isnan(case.sensitivity).all()
        ]
        if cases:
            yield _table(title, cases, bundle)
