"""The Python API: the gateway's results for exams in memory or in files, with nothing stored."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from gateway.formats.tables.files import Spelling
from gateway.formats.tables.sheets import Frame
from gateway.ingest.files import Files, UnreadInput
from gateway.record.chart import Chart
from gateway.record.limits import site_limits
from gateway.settings import Settings, environment
from ml.errors import IsopterError
from ml.results import HORIZONS, Assessment
from ml.verdict.limits import Limits

if TYPE_CHECKING:
    from ml.models.bundle import ModelBundle

__all__ = ["EyeAssessment", "IsopterError", "UnreadInput", "assess"]

FilePath = str | os.PathLike[str]
_PATIENTS_AT_ONCE = 1024
_FAILURES_QUOTED = 20


class EyeAssessment(Assessment, frozen=True, kw_only=True):
    """What the models say about one eye of one patient."""

    patient_id: str
    authority: str

    def to_json(self) -> str:
        """The line that `isopter assess --json` prints."""
        named = {"patient_id": self.patient_id, "authority": self.authority}
        return msgspec.json.encode(named | msgspec.structs.asdict(self)).decode()

    def to_row(self) -> dict[str, Any]:
        """The main numbers, flat, for a DataFrame with a row for each eye."""
        rate, measured = self.shown_rate, self.measured
        return {
            "patient_id": self.patient_id,
            "eye": self.eye.value,
            "last_test": self.last_test,
            "fields_used": self.fields_used,
            "md": measured and measured.md,
            "md_rate": rate and rate.estimate,
            "md_rate_low": rate and rate.low,
            "md_rate_high": rate and rate.high,
            "progression": self.progression and self.progression.probability,
            "rapid_worsening": self.rapid_worsening and self.rapid_worsening.probability,
            "central_defect": self.central_field and self.central_field.probability,
            "flags": " ".join(flag.code for flag in self.flags),
            "authority": self.authority,
            "priority": self.priority and self.priority.value,
            "headline": self.headline,
            "action": self.priority and self.priority.action,
            "measured_md": measured and measured.md,
            "measured_md_slope": measured and measured.md_slope and measured.md_slope.estimate,
            "modelled_md": self.md and self.md.estimate,
        }


def assess(
    exams: Frame | Iterable[Mapping[str, object]] | FilePath | Iterable[FilePath],
    *,
    horizons: Sequence[float] = HORIZONS,
    bundle: FilePath | None = None,
    errors: Literal["raise", "warn"] = "raise",
    date_order: Literal["dmy", "mdy"] | None = None,
    percentages: Literal["fractions", "points"] | None = None,
    encoding: str = "utf-8",
) -> list[EyeAssessment]:
    """Assess every eye, in the order that patients first appear, right eye before left.

    Args:
        exams: A DataFrame, or a list of dicts, with the columns of Isopter's table format; or files and
            folders in any input format. A dict may give its points as a list, under `sensitivity`.
        horizons: Years after each eye's last test to forecast.
        bundle: The folder of a model bundle. The default is the one that Isopter ships.
        errors: "warn" assesses what can be read, warns of the rest and flags those patients as incomplete.
        date_order: How to read a date such as 01/02/2024.
        percentages: Whether 0.05, in a column of percentages, is 5% or 0.05%.
        encoding: Of CSV files.

    Raises:
        UnreadInput: Some of the input cannot be read. The message says where and why.
    """
    failures: list[str] = []
    notices: list[str] = []
    spelling = Spelling.of(encoding, date_order, percentages)
    settings = Settings(**environment())
    limits = site_limits(settings)
    files = Files(settings, spelling, failures.append, notices.append)
    given: Any = [exams] if isinstance(exams, str | os.PathLike) else exams
    given = given if isinstance(given, Frame) else list(given)
    if isinstance(given, list) and all(isinstance(item, str | os.PathLike) for item in given):
        charts = files.charts(map(Path, given))
    else:
        charts = files.charts_of(given)
    if len(failures) > _FAILURES_QUOTED:
        failures[_FAILURES_QUOTED:] = [f"and {len(failures) - _FAILURES_QUOTED} more"]
    if failures and errors != "warn":
        raise UnreadInput("\n".join(failures))
    for notice in notices + failures:
        warnings.warn(notice, stacklevel=2)
    return [eye for _, eyes in assess_charts(charts, horizons, bundle, limits) for eye in eyes]


def assess_charts(
    charts: Sequence[Chart], horizons: Sequence[float], bundle: FilePath | None, limits: Limits
) -> Iterator[tuple[Chart, list[EyeAssessment]]]:
    """A batch at a time, so that a large clinic's results can be printed without holding them all."""
    if not charts:
        return
    from ml import assess as models
    from ml.models.bundle import ModelBundle

    loaded = _shipped() if bundle is None else ModelBundle.load(Path(bundle))
    for start in range(0, len(charts), _PATIENTS_AT_ONCE):
        batch = [(chart, chart.histories()) for chart in charts[start : start + _PATIENTS_AT_ONCE]]
        histories = [history for _, eyes in batch for history in eyes]
        found = iter(models.assess(histories, loaded, horizons, limits))
        for chart, eyes in batch:
            named: dict[str, Any] = {"patient_id": chart.patient.number, "authority": chart.patient.authority}
            yield chart, [EyeAssessment(**msgspec.structs.asdict(next(found)) | named) for _ in eyes]


@cache
def _shipped() -> "ModelBundle":
    from ml.models.bundle import ModelBundle

    return ModelBundle.load()
