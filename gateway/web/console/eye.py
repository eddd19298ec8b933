"""One eye as the pages show it: its exams, the classical analysis, and what the models said."""

import math
from dataclasses import dataclass
from datetime import date, timedelta
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import structlog
from msgspec.structs import replace

from gateway.record.chart import Chart, ChartExam
from gateway.web.console import wording
from ml.clinical.analysis import Field, analyse
from ml.clinical.anatomy import sectors
from ml.clinical.events import BASELINE_TESTS
from ml.clinical.exams import QUADRANTS, SECTORS, Exam, Eye, History, Kind, Surgery
from ml.clinical.grids import Pattern
from ml.clinical.indices import SEVERELY_DEPRESSED_MD
from ml.clinical.norms import normal
from ml.clinical.series import Source, is_standard
from ml.clinical.trends import Trend, device_trends, oct_trends
from ml.models.encode import encode
from ml.results import Assessment, Interval
from ml.selection import SCAN_REASONS, Reason, select

log = structlog.get_logger()

_LEAF = 28
_LETTERS = ("T", "ST", "SN", "N", "IN", "IT")
_SERVES = (
    "Central",
    "Inferior arcuate",
    "Inferior peripheral",
    "Temporal",
    "Superior peripheral",
    "Superior arcuate",
)
_QUADRANT_OF = ("temporal", "superior", "superior", "nasal", "inferior", "inferior")
# As DICOM counts them: 3 is nasal in both eyes.
_HOURS = dict(zip(QUADRANTS, ((11, 12, 1), (2, 3, 4), (5, 6, 7), (8, 9, 10)), strict=True))


@dataclass
class Test:
    """A field, with what ties it to the record."""

    entry: ChartExam
    field: Field
    left_out: str | None  # why
    age: float | None

    @property
    def exam(self) -> Exam:
        return self.entry.exam

    def computed(self, name: str) -> float | None:
        if self.field.indices is None or (name == "vfi" and self.exam.pattern is Pattern.P10_2):
            return None
        value = float(getattr(self.field.indices, name))
        return None if math.isnan(value) else value

    def index(self, name: str) -> float | None:
        """The device's own, as on the printout, where it sent one."""
        return self.exam.values.get(name, self.computed(name))

    @property
    def shows_pattern_deviation(self) -> bool:
        return self.field.indices is not None and bool(self.field.indices.md >= SEVERELY_DEPRESSED_MD)

    @property
    def sensitivity(self) -> list[float | None] | None:
        """For the greyscale. A device that sent only deviations has them laid on the normal field."""
        if self.exam.sensitivity:
            return list(self.exam.sensitivity)
        if self.field.indices is None or self.exam.pattern is None:
            return None
        healthy = normal(self.exam.pattern, math.nan if self.age is None else self.age)
        return list((healthy + self.field.indices.td).tolist())


class Sector(NamedTuple):
    letters: str
    name: str
    serves: str
    rnfl: float | None  # um
    quadrant: str | None  # named where the scan has no finer sectors
    total_deviation: float | None
    rate: Interval | None


class EyeView:
    def __init__(self, chart: Chart, history: History, assessment: Assessment | None) -> None:
        self.chart, self.history, self.assessment, self.eye = chart, history, assessment, history.eye
        self.selection = chosen = select(history)
        used = {exam.id for exam in (*chosen.fields, *chosen.ten_twos)}
        unused = {exam.id for exam in history.exams} - used
        # The plain regression rests on the very tests that the models read, so the two can be compared.
        self.analysis = analyse(replace(history, baseline=None), unused)
        self.entries = [entry for entry in chart.exams if entry.exam.eye is self.eye]
        reasons = {left.exam: left.reason for left in chosen.left_out if left.reason not in SCAN_REASONS}
        fields = [entry for entry in self.entries if entry.exam.pattern]
        self.tests = [
            Test(entry, field, None if exam.id in used else reasons.get(exam.id), history.age(exam.day))
            for entry, field in zip(fields, self.analysis.fields, strict=True)
            for exam in [entry.exam]
        ]

    @cached_property
    def followed(self) -> list[Test]:
        """The tests in the trend."""
        ids = {exam.id for exam in self.selection.fields}
        return [test for test in self.tests if test.exam.id in ids]

    @property
    def latest(self) -> Test | None:
        return self.followed[-1] if self.followed else None

    @property
    def staged(self) -> Test | None:
        """False positives flatter a field, so an eye with no reliable one has no stage."""
        return None if self.selection.only_unreliable else self.latest

    @property
    def pictured(self) -> Test | None:
        """The newest test in the trend that has points."""
        return next((test for test in reversed(self.followed) if test.field.indices), None)

    @property
    def ten_two(self) -> Test | None:
        """The newest that counts, with points or without."""
        return self.ten_twos[-1] if self.ten_twos else None

    @property
    def ten_twos(self) -> list[Test]:
        return [test for test in self.tests if test.exam.pattern is Pattern.P10_2 and not test.left_out]

    @property
    def exclusions(self) -> list[date]:
        return [entry.exam.day for entry in self.entries if entry.exam.id in self.history.excluded]

    def leaf(self, back: int) -> tuple[list[Test], int, int]:
        """The baselines and a page of later tests, `back` from the newest; how many precede and follow it."""
        later = self.tests[BASELINE_TESTS:]
        end = len(later) - _LEAF * min(back, max(len(later) - 1, 0) // _LEAF)
        start = max(end - _LEAF, 0)
        return self.tests[:BASELINE_TESTS] + later[start:end], start, len(later) - end

    def trend(self, measure: str) -> Trend | None:
        """Of "md" or "vfi", on the scale and from the source that the models follow."""
        trends = self.analysis.vfi if measure == "vfi" else self.analysis.md
        if self.selection.scale is Pattern.P10_2:
            trends = self.analysis.central_md if measure == "md" else []
        same = (trend for trend in trends if (trend.source is Source.DEVICE) == self.selection.device_md)
        own = next(same, trends[0] if trends else None)
        if measure == "md" and len(own.exams if own else ()) < len(self.selection.fields):
            return self._mixed_md
        return own

    @cached_property
    def _mixed_md(self) -> Trend | None:
        """Where no one source has every field, the very MDs that the models read."""
        chosen = self.selection
        read = zip(chosen.fields, encode([chosen]).tests.md.tolist(), strict=True)
        exams = [replace(exam, pattern=chosen.scale, values={"md": md}) for exam, md in read]
        return next(iter(device_trends(exams)), None)

    def off_trend(self, measure: str) -> list[tuple[date, float, str]]:
        """The left-out tests that can be drawn on this trend's axis, each with its value and why."""
        if measure == "rnfl":
            scans = [(entry.exam, why) for entry, why in self.other_exams if "rnfl_mean" in entry.exam.values]
            return [
                (e.day, e.values["rnfl_mean"], why) for e, why in scans if why and why != Reason.OTHER_SCANNER
            ]
        central, own = self.selection.scale is Pattern.P10_2, self.selection.device_md
        return [
            (test.exam.day, value, test.left_out)
            for test in self.tests
            if test.left_out and is_standard(test.exam) and (test.exam.pattern is Pattern.P10_2) == central
            for computed in [None if own else test.computed(measure)]
            if (value := test.index(measure) if computed is None else computed) is not None
        ]

    @cached_property
    def pressures(self) -> list[Exam]:
        return [e for e in self.history.exams if "iop" in e.values and e.id not in self.history.excluded]

    @cached_property
    def oct(self) -> list[Trend]:
        """Every thickness on every device, from the scans that are good enough."""
        return oct_trends(self.selection.others)

    @property
    def rnfl(self) -> list[Trend]:
        return [trend for trend in self.oct if trend.measure == "rnfl_mean"]

    @property
    def other_exams(self) -> list[tuple[ChartExam, str | None]]:
        """OCT, pressure and acuity, each with why it was left out."""
        counted = {exam.id for exam, _ in self.selection.scans}
        reasons = {
            left.exam: left.reason
            for left in self.selection.left_out
            if left.reason in (*SCAN_REASONS, Reason.EXCLUDED, Reason.BEFORE_BASELINE)
        }
        return [
            (entry, None if entry.exam.id in counted else reasons.get(entry.exam.id))
            for entry in self.entries
            if entry.exam.has(Kind.OCT) or entry.exam.has(Kind.CLINICAL)
        ]

    @property
    def measured(self) -> set[str]:
        return {name for exam in self.history.exams for name in exam.values}

    @cached_property
    def scan(self) -> Exam | None:
        """The newest scan that has sectors of any kind."""
        parted = (t.exams[-1] for t in self.oct if t.measure.startswith("rnfl") and t.measure != "rnfl_mean")
        return max(parted, key=lambda exam: exam.day, default=None)

    def thickness(self, *measures: str) -> float | None:
        """The mean of these measures in the newest scan."""
        trends = [t for t in self.oct if t.measure in measures and t.exams[-1] is self.scan]
        if len(trends) < len(measures):
            return None
        return sum(trend.values[-1] for trend in trends) / len(trends)

    @cached_property
    def sectors(self) -> list[Sector]:
        test, rates = self.pictured, (self.assessment and self.assessment.sector_rates) or {}
        found = []
        for index, (name, quadrant) in enumerate(zip(SECTORS, _QUADRANT_OF, strict=True)):
            own = self.thickness(f"rnfl6_{name}")
            hours = [f"rnfl_clock{hour}" for hour in _HOURS[quadrant]]
            rnfl = own or self.thickness(f"rnfl_{quadrant}") or self.thickness(*hours)
            deviation = None
            if test and test.field.indices and test.exam.pattern:
                points = test.field.indices.td[sectors(test.exam.pattern) == index]
                deviation = None if np.isnan(points).all() else float(np.nanmean(points))
            coarse = quadrant if rnfl and not own else None
            found.append(
                Sector(_LETTERS[index], name, _SERVES[index], rnfl, coarse, deviation, rates.get(name))
            )
        return found

    @property
    def proposed_baseline(self) -> tuple[Surgery, date] | None:
        """The last operation that the trend spans, and the next day: a test that same day came first."""
        if not self.selection.fields:
            return None
        start = max(self.selection.fields[0].day, self.history.baseline or date.min)
        spanned = [surgery for surgery in self.history.surgeries if start <= surgery.day < date.today()]
        return (spanned[-1], spanned[-1].day + timedelta(days=1)) if spanned else None

    @property
    def follow_up(self) -> str:
        fields = self.selection.fields
        if not fields:
            return "No field to follow"
        years = self.selection.years
        return wording.count(len(fields), "field") + (f" over {years:.1f} years" if years >= 0.05 else "")


@dataclass
class Fault:
    """Stands in for an eye whose exams crash the analysis. It is false, as there is nothing to draw."""

    cause: str
    entries: list[ChartExam]
    assessment: Assessment | None

    def __bool__(self) -> Literal[False]:
        return False


def view(chart: Chart, eye: Eye, assessment: Assessment | None) -> EyeView | Fault | None:
    """None for an eye without exams."""
    if not (history := chart.history(eye)):
        return None
    try:
        return EyeView(chart, history, assessment)
    except Exception as error:
        log.exception("analysis_failed")
        # Excluding the exam at fault mends the eye's result, and so must mend its page.
        sound = replace(chart, exams=[e for e in chart.exams if e.exam.id not in history.excluded])
        if history.excluded and (mended := view(sound, eye, assessment)):
            return mended
        entries = [entry for entry in chart.exams if entry.exam.eye is eye]
        return Fault(f"{type(error).__name__}: {error}", entries, assessment)


def views(chart: Chart, assessments: dict[Eye, Assessment]) -> dict[Eye, EyeView | Fault | None]:
    """Right eye first."""
    return {eye: view(chart, eye, assessments.get(eye)) for eye in Eye}
