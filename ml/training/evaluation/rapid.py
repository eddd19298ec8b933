"""The risk of rapid worsening, against the slope that each eye went on to show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ml.assess import assess
from ml.clinical.surface import Floats
from ml.models.bundle import ModelBundle
from ml.results import FlagCode
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.selection import has_points
from ml.training.cases import LABEL_TESTS, Course, slope
from ml.training.evaluation.groups import Mask, as_it_was, percent, subgroups
from ml.training.figures import Bootstrap, Cell, Table, figure
from ml.training.tables import points_only


class Risks(NamedTuple):
    """One row an eye."""

    patients: list[str]
    risk: Floats
    flagged: Mask
    rapid: Mask
    seen_slope: Floats
    later_slope: Floats  # NaN with fewer than three unseen tests
    groups: dict[str, Mask]


def _risks(eyes: list[Course], tests: int, bundle: ModelBundle) -> Risks:
    histories = [as_it_was(course, tests) for course in eyes]
    assessments = assess(histories, bundle)
    return Risks(
        patients=[course.patient for course in eyes],
        risk=np.array(
            [found.rapid_worsening and found.rapid_worsening.probability for found in assessments], float
        ),
        flagged=np.array(
            [any(flag.code is FlagCode.RAPID_WORSENING for flag in found.flags) for found in assessments]
        ),
        rapid=np.array([slope(course.years, course.md) < RAPID_DB_PER_YEAR for course in eyes]),
        seen_slope=np.nan_to_num([slope(course.years[:tests], course.md[:tests]) for course in eyes]),
        later_slope=np.array(
            [slope(c.years[tests:], c.md[tests:]) if len(c.md) >= tests + 3 else np.nan for c in eyes]
        ),
        groups=subgroups(histories, assessments),
    )


def score(eyes: list[Course], bundle: ModelBundle) -> dict[str, Risks]:
    eyes = [course for course in eyes if len(course.years) >= LABEL_TESTS]
    bare = [course for course in eyes if not any(map(has_points, course.chosen.fields))]
    return {
        f"{tests} with {given}": _risks(pool, tests, bundle)
        for given, pool in (("points", points_only(eyes)), ("MD and PSD", bare))
        for tests in (1, 2, 3)
        if pool
    }


def tables(scored: dict[str, Risks]) -> Iterator[Table]:
    overall: dict[str, list[Cell]] = {}
    flag: dict[str, list[Cell]] = {}
    by_group: dict[str, list[Cell]] = {}
    for name, (patients, risk, flagged, rapid, seen_slope, later_slope, groups) in scored.items():
        resampling = Bootstrap(patients)
        unseen = resampling.aucs(later_slope < RAPID_DB_PER_YEAR, risk, ~np.isnan(later_slope))
        aucs = resampling.aucs(rapid, risk), resampling.aucs(rapid, -seen_slope), unseen
        overall[name] = [
            len(risk),
            int(rapid.sum()),
            *map(figure, aucs),
            f"{risk.mean():.1%}",
            percent(rapid),
        ]
        flag[name] = [percent(flagged, rapid), percent(rapid, flagged), f"{100 * flagged.mean():.1f}"]
        for group, among in groups.items() if name.startswith("3") else ():
            counts = int(among.sum()), int(rapid[among].sum())
            auc = figure(resampling.aucs(rapid, risk, among))
            by_group[f"{name}: {group}"] = [*counts, auc, f"{risk[among].mean():.1%}", percent(rapid, among)]
    columns = [
        "Fields",
        "Eyes",
        "Rapid",
        "AUC",
        "AUC of regression",
        "AUC on unseen tests",
        "Mean risk",
        "Share",
    ]
    yield Table("Rapid worsening: a slope under -1 dB a year over five or more tests", columns, dict(overall))
    yield Table("Rapid worsening by group", [*columns[:4], *columns[-2:]], dict(by_group))
    yield Table(
        "The rapid-worsening flag", ["Fields", "Sensitivity", "Precision", "Per 100 eyes"], dict(flag)
    )
