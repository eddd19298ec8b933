"""From eyes' histories to their assessments. The workers and `isopter assess` share this one function."""

from collections.abc import Sequence
from importlib import import_module
from itertools import repeat
from typing import Any

from ml.clinical.exams import History
from ml.errors import IsopterError
from ml.models.bundle import ModelBundle
from ml.models.encode import encode
from ml.models.estimates import estimate
from ml.models.predictor import MAX_HORIZON_YEARS
from ml.results import HORIZONS, Assessment, Model, Priority
from ml.selection import select
from ml.verdict import signs, structure, wording
from ml.verdict.limits import Limits
from ml.verdict.priority import judge
from ml.verdict.rules import Evidence

# Enough to spread the fixed cost of a pass. More gains a CPU nothing, and takes memory.
EYES_AT_ONCE = {"cpu": 256, "cuda": 8192}
# A model whose folder is missing fails here, at import.
_RESULTS = {model: import_module(f"ml.models.{model.key}.result").result for model in Model}


def _assessment(eye: Evidence, bundle: ModelBundle) -> Assessment:
    chosen, found, verdict = eye.chosen, eye.found, judge(eye)
    codes = {flag.code for flag in verdict.flags}
    parts: dict[str, Any] = {}
    absent = {}
    for model, result in _RESULTS.items():
        if isinstance(own := result(chosen, found, codes, verdict.priority is Priority.STABLE), str):
            absent[model] = own
        else:
            parts |= own
    used = [*chosen.fields[-1:], *chosen.ten_twos[-1:], *chosen.others[-1:]]
    return Assessment(
        eye=chosen.history.eye,
        bundle=bundle.version,
        last_test=max(exam.day for exam in used or chosen.history.exams),
        fields_used=len(chosen.fields),
        priority=verdict.priority,
        summary=wording.summary(chosen, found, verdict.headline),
        structure=list(eye.structure),
        absent=absent,
        next_test_months=verdict.months if chosen.fields else 0,
        drivers=wording.drivers(chosen, found),
        left_out=chosen.left_out,
        flags=verdict.flags,
        **parts,
    )


def _assess_batch(
    histories: Sequence[History], bundle: ModelBundle, horizons: Sequence[float], limits: Limits
) -> list[Assessment]:
    selections = [select(history) for history in histories]
    batch = encode(selections)
    eyes = map(
        Evidence, selections, estimate(selections, batch, bundle, horizons), signs.read(batch), repeat(limits)
    )
    return [_assessment(eye._replace(structure=structure.regions(eye)), bundle) for eye in eyes]


def assess(
    histories: Sequence[History],
    bundle: ModelBundle,
    horizons: Sequence[float] = HORIZONS,
    limits: Limits | None = None,
) -> list[Assessment]:
    """One assessment for each history, in order. None depends on the others."""
    if not all(0 <= years <= MAX_HORIZON_YEARS for years in horizons):
        raise IsopterError(f"A forecast's horizon must be from 0 to {MAX_HORIZON_YEARS:.0f} years.")
    horizons = [float(years) for years in horizons]
    size = EYES_AT_ONCE["cpu" if bundle.device == "cpu" else "cuda"]
    return [
        assessment
        for start in range(0, len(histories), size)
        for assessment in _assess_batch(histories[start : start + size], bundle, horizons, limits or Limits())
    ]
