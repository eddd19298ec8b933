"""Is the model right here? A worker scores stored predictions, and keeps only the totals."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from statistics import fmean, pvariance

import msgspec
from msgspec import Struct

from gateway.monitoring import scoring
from gateway.monitoring.scoring import Event, ScoredForecast, ScoredRisk, Target
from gateway.store import charts, notes, results, worklist
from gateway.store.database import Database
from ml.models.encode import encode
from ml.results import FlagCode
from ml.selection import select

# The most recently tested, so that the figures describe today's clinic, at a fixed cost.
MOST_EYES = 2000
ENOUGH = 30  # eyes, or tests of an input, below which no verdict is given
RECENT, EARLIER = timedelta(days=183), timedelta(days=730)
DRIFT_SDS = 0.5
LOWEST_COVERAGE = 0.85
_NOTE = "quality"
_BATCH = 10
_LEEWAY = 1.05
_REST = 20  # times as long as the last pass took
_BIN_EDGES = (0.05, 0.1, 0.3, 0.6)


class Accuracy(Struct):
    target: Target
    horizon: str
    eyes: int
    tests: int
    error: float
    baseline: float
    coverage: float
    # Over only the tests that had three before them, since a regression needs that many.
    regression: float | None = None
    error_beside_regression: float | None = None

    @property
    def trouble(self) -> list[str]:
        checks = {
            "Worse than the baseline": self.error > self.baseline * _LEEWAY,
            "Intervals too narrow": self.coverage < LOWEST_COVERAGE,
        }
        return [words for words, failed in checks.items() if failed and self.eyes >= ENOUGH]


class Bin(Struct):
    cases: int
    predicted: float
    observed: float

    @property
    def limits(self) -> tuple[float, float]:
        """Wilson's 90% interval of the observed share."""
        n, p, z2 = self.cases, self.observed, 1.645**2
        middle, half = p + z2 / (2 * n), math.sqrt(z2 * (p * (1 - p) / n + z2 / (4 * n * n)))
        return (middle - half) / (1 + z2 / n), (middle + half) / (1 + z2 / n)


class Calibration(Struct):
    event: Event
    whole: Bin
    bins: list[Bin]
    brier: float

    @property
    def baseline_brier(self) -> float:
        """Of giving every eye the share that was observed."""
        return self.whole.observed * (1 - self.whole.observed)

    @property
    def trouble(self) -> list[str]:
        (low, high), predicted = self.whole.limits, self.whole.predicted
        checks = {"Risks too low": predicted < low, "Risks too high": predicted > high}
        return [words for words, failed in checks.items() if failed and self.whole.cases >= ENOUGH]


class Drift(Struct):
    input: str
    earlier: float
    recent: float
    tests: int  # of the period that has fewer
    shift: float  # in standard deviations

    @property
    def trouble(self) -> list[str]:
        return ["Has drifted"] if abs(self.shift) >= DRIFT_SDS and self.tests >= ENOUGH else []


class Quality(Struct):
    made: datetime
    seconds: float
    eyes: int
    unusual: int  # eyes flagged as unlike the training data
    bundles: list[str]
    accuracy: list[Accuracy]
    calibration: list[Calibration]
    drift: list[Drift]


def latest(db: Database) -> Quality | None:
    note = notes.get(db, _NOTE)
    return None if note is None else msgspec.convert(note, Quality)


def refresh(db: Database) -> Iterator[None]:
    """Score again if results have changed and the last pass has had its rest. Yields between short steps."""
    made, last, changed = datetime.now(UTC), latest(db), worklist.newest_result(db)
    if not changed or (
        last and (changed < last.made or (made - last.made).total_seconds() < last.seconds * _REST)
    ):
        return
    chosen = worklist.find(db, worklist.Query(worklist.View.EVERYONE, worklist.Order.TESTED), MOST_EYES)
    tally, seconds = _Tally(), 0.0
    for start in range(0, len(chosen), _BATCH):
        began = time.thread_time()
        tally.add(db, chosen[start : start + _BATCH])
        seconds += time.thread_time() - began
        yield
    notes.put(db, _NOTE, msgspec.to_builtins(tally.total(made, seconds)))


class _Tally:
    def __init__(self) -> None:
        self._misses: dict[tuple[Target, str], list[tuple[str, ScoredForecast]]] = defaultdict(list)
        self._outcomes: dict[Event, list[ScoredRisk]] = defaultdict(list)
        self._inputs: dict[str, list[tuple[date, float]]] = defaultdict(list)
        self._bundles: Counter[str] = Counter()
        self._eyes = self._unusual = 0

    def add(self, db: Database, eyes: list[tuple[str, str]]) -> None:
        # A chart that no worker has got through may hold a poison exam, which would end every pass.
        rows = worklist.rows(db, [name for name, _ in eyes])
        loaded = charts.load(db, {row.patient_id for row in rows if not row.behind})
        found = [
            (name, select(history), [version.result for version in versions])
            for name, patient in eyes
            if patient in loaded and (versions := results.history(db, name))
            if (history := loaded[patient].history(versions[0].result.assessment.eye))
        ]
        if not found:
            return
        tests = encode([chosen for _, chosen, _ in found]).tests
        for row, (name, chosen, said) in enumerate(found):
            md = tests.md[tests.eye == row]
            self._eyes += 1
            self._unusual += any(flag.code is FlagCode.UNUSUAL_INPUT for flag in said[0].assessment.flags)
            self._bundles.update({result.assessment.bundle for result in said})
            for input_name, values in scoring.inputs(chosen, md).items():
                self._inputs[input_name] += values
            for score in scoring.Scorer(chosen, md, said).scores():
                if isinstance(score, ScoredForecast):
                    self._misses[score.target, score.horizon].append((name, score))
                else:
                    self._outcomes[score.event].append(score)

    def total(self, made: datetime, seconds: float) -> Quality:
        order = sorted(self._misses, key=lambda key: (list(Target).index(key[0]), key[1]))
        newest = max((day for values in self._inputs.values() for day, _ in values), default=date.today())
        drifts = (_drift(name, values, newest) for name, values in sorted(self._inputs.items()))
        return Quality(
            made=made,
            seconds=seconds,
            eyes=self._eyes,
            unusual=self._unusual,
            bundles=[bundle for bundle, _ in self._bundles.most_common()],
            accuracy=[_accuracy(self._misses[key]) for key in order],
            calibration=[_calibration(self._outcomes[event]) for event in Event if event in self._outcomes],
            drift=[drift for drift in drifts if drift],
        )


def _accuracy(scored: list[tuple[str, ScoredForecast]]) -> Accuracy:
    misses = [miss for _, miss in scored]
    fitted = [miss for miss in misses if not math.isnan(miss.regression)]
    return Accuracy(
        target=misses[0].target,
        horizon=misses[0].horizon,
        eyes=len({eye for eye, _ in scored}),
        tests=len(misses),
        error=fmean(miss.error for miss in misses),
        baseline=fmean(miss.baseline for miss in misses),
        coverage=fmean(miss.covered for miss in misses),
        regression=fmean(miss.regression for miss in fitted) if fitted else None,
        error_beside_regression=fmean(miss.error for miss in fitted) if fitted else None,
    )


def _bin(outcomes: list[ScoredRisk]) -> Bin:
    return Bin(len(outcomes), fmean(o.probability for o in outcomes), fmean(o.happened for o in outcomes))


def _calibration(outcomes: list[ScoredRisk]) -> Calibration:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[sum(outcome.probability >= edge for edge in _BIN_EDGES)].append(outcome)
    brier = fmean((outcome.probability - outcome.happened) ** 2 for outcome in outcomes)
    bins = [_bin(groups[key]) for key in sorted(groups)]
    return Calibration(outcomes[0].event, _bin(outcomes), bins, brier)


def _drift(name: str, values: list[tuple[date, float]], newest: date) -> Drift | None:
    recent = [value for day, value in values if newest - day <= RECENT]
    earlier = [value for day, value in values if RECENT < newest - day <= RECENT + EARLIER]
    if not recent or not earlier:
        return None
    # The floor keeps a change from all of one value to all of another finite.
    spread = max(math.sqrt((pvariance(recent) + pvariance(earlier)) / 2), 0.1)
    before, now = fmean(earlier), fmean(recent)
    return Drift(name, before, now, min(len(recent), len(earlier)), (now - before) / spread)
