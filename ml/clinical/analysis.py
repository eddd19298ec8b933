"""The classical analysis of one eye's fields: what a clinician's page draws beside the models."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ml.clinical.events import Alert, events, shipped_limits
from ml.clinical.exams import Exam, History
from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import Indices, places_of_24_2
from ml.clinical.series import Series, Source, is_standard, point_series, points_of, series_of, trend_pattern
from ml.clinical.staging import STAGES, Stage, stage, stage_by_md
from ml.clinical.trends import Pointwise, Trend, device_trends, pointwise, recomputed_trends


@dataclass(slots=True)
class Field:
    """One field as its printout shows it. Arrays follow the exam's own pattern, in right-eye orientation."""

    exam: Exam  # its `values` hold the device's own indices
    in_trends: bool  # False if it was left out, precedes the baseline, or is not a standard test
    indices: Indices | None = None  # None without points, and for a test that the norms do not describe
    source: Source | None = None  # of `indices`
    stage: Stage | None = None
    staged_by_md_alone: bool = True
    marks: NDArray[np.int8] | None = None  # GPA-style, as in events.Events
    alert: Alert | None = None


@dataclass(slots=True)
class Analysis:
    """Each list of trends has one for every source and instrument, the longest first."""

    fields: list[Field]  # every field, oldest first
    md: list[Trend]
    vfi: list[Trend]
    central_md: list[Trend]  # measured 10-2s
    pointwise: Pointwise | None
    central_pointwise: Pointwise | None
    alert: Alert | None  # GPA-style, at the newest 24-2 that counts


def analyse(history: History, left_out: Collection[str] = ()) -> Analysis:
    """`left_out` holds the ids of unreliable fields. A clinician's exclusions and baseline apply as well."""

    def counts(exam: Exam) -> bool:
        unwanted = exam.id in left_out or exam.id in history.excluded
        return not unwanted and (history.baseline is None or exam.day >= history.baseline)

    fields = [Field(exam, counts(exam) and is_standard(exam)) for exam in history.exams if exam.pattern]
    used = [field.exam for field in fields if field.in_trends]
    all_series = point_series(history, used)
    _describe(history, fields)
    standard = next((series for series in all_series if series.pattern is Pattern.P24_2), None)
    wide = next((series for series in all_series if series.pattern is not Pattern.P10_2), None)
    central = next((series for series in all_series if series.pattern is Pattern.P10_2), None)
    trends = [trend for series in all_series for trend in recomputed_trends(series)] + device_trends(used)
    trends.sort(key=lambda trend: -len(trend.values))
    return Analysis(
        fields=fields,
        md=[trend for trend in trends if trend.measure == "md" and trend.instrument != Pattern.P10_2],
        vfi=[trend for trend in trends if trend.measure == "vfi" and trend.instrument != Pattern.P10_2],
        central_md=[trend for trend in trends if trend.measure == "md" and trend.instrument == Pattern.P10_2],
        pointwise=pointwise(wide) if wide else None,
        central_pointwise=pointwise(central) if central else None,
        alert=_mark_events(fields, standard) if standard else None,
    )


def _describe(history: History, fields: list[Field]) -> None:
    """Give each field its deviations, indices and stage, a pattern at a time."""
    groups: dict[tuple[Pattern, Source], list[Field]] = defaultdict(list)
    for field in fields:
        exam = field.exam
        if exam.pattern is None or not is_standard(exam):
            continue
        source = next((s for s in (Source.RECOMPUTED, Source.DEVICE_POINTS) if points_of(exam, s)), None)
        if source:
            groups[exam.pattern, source].append(field)
        elif "md" in exam.values and exam.pattern is not Pattern.P10_2:
            field.stage = STAGES[int(stage_by_md(exam.values["md"]))]

    for (pattern, source), group in groups.items():
        exams = [field.exam for field in group]
        own = series_of(history, exams, pattern, source)
        holds_24_2 = trend_pattern(pattern) is Pattern.P24_2
        graded = series_of(history, exams, Pattern.P24_2, source) if holds_24_2 else None
        stages = stage(graded.indices, graded.sensitivity) if graded else stage_by_md(own.indices.md)
        for field, row, rank in zip(group, zip(*own.indices, strict=True), stages.tolist(), strict=True):
            field.indices, field.source = Indices(*row), source
            if pattern is not Pattern.P10_2 and not math.isnan(field.indices.md):
                field.stage, field.staged_by_md_alone = STAGES[rank], graded is None


def _mark_events(fields: list[Field], series: Series) -> Alert:
    found = events(series.indices, series.normal, shipped_limits())
    field_of = {id(field.exam): field for field in fields}
    for exam, marks, alert in zip(series.exams, found.marks, found.alerts, strict=True):
        field = field_of[id(exam)]
        field.marks, field.alert = marks, alert
        if exam.pattern and exam.pattern is not Pattern.P24_2:
            field.marks = np.zeros(len(GRIDS[exam.pattern]), np.int8)
            field.marks[places_of_24_2(exam.pattern)] = marks
    return found.alerts[-1]
