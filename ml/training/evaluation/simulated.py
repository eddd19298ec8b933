"""What only simulated eyes can show: whether intervals hold the true rate, and whether flags are right."""

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ml.assess import assess
from ml.clinical.exams import Eye, History
from ml.clinical.grids import Pattern
from ml.clinical.norms import normal
from ml.clinical.surface import Floats
from ml.models.bundle import ModelBundle
from ml.models.encode import encode
from ml.models.places import SEEING, WIDE, WIDE_SECTORS, central_normal, defect
from ml.results import FlagCode, Interval
from ml.results.model_table import RAPID_DB_PER_YEAR
from ml.selection import select
from ml.simulate import cohort, fields
from ml.training.cases import slope
from ml.training.evaluation.alerts import raised
from ml.training.evaluation.groups import Mask, percent
from ml.training.figures import Cell, Table
from ml.verdict.caveats import FLOOR_MD_DB

_FLAG_TESTS = 10


def _judged(intervals: list[Interval | None], truth: Floats) -> tuple[float, str]:
    estimate, low, high = np.array([(i.estimate, i.low, i.high) for i in intervals if i]).T
    return np.abs(estimate - truth.ravel()).mean(), percent((low <= truth.ravel()) & (truth.ravel() <= high))


def _rates(rng: Generator, bundle: ModelBundle, count: int) -> Table:
    rows: dict[str, list[Cell]] = {}
    for tests in 3, 6, 10:
        eyes, years = fields.draw(rng, count), fields.schedule(rng, count, tests)
        scanned, true = cohort.histories(rng, eyes, years, scanned_share=1), cohort.truth(eyes, years)
        bare = [replace(h, exams=tuple(replace(exam, values={}) for exam in h.exams)) for h in scanned]
        found, with_oct = assess(bare, bundle), assess(scanned, bundle)
        md = encode([*map(select, bare)]).tests.md.reshape(count, tests)
        points = np.array([(r.low, r.high) for eye in found if (r := eye.point_rates)], float)[..., SEEING]
        by_sector = np.column_stack(
            [true.point_rates[:, sector == WIDE_SECTORS].mean(1) for sector in range(6)]
        )
        rows[str(tests)] = [
            np.abs([slope(*series) for series in zip(years, md, strict=True)] - true.md_rate).mean(),
            *_judged([eye.md_rate for eye in found], true.md_rate),
            *_judged([eye.md_rate for eye in with_oct], true.md_rate),
            _judged([eye.vfi_rate for eye in found], true.vfi_rate)[1],
            _judged([rate for eye in found for rate in (eye.sector_rates or {}).values()], by_sector)[1],
            percent(((points[:, 0] <= true.point_rates) & (true.point_rates <= points[:, 1])).ravel()),
        ]
    columns = ["Fields", "Error of regression", "Error", "Coverage", "Error with OCT", "Coverage with OCT"]
    return Table(
        "The true rate of MD, in dB a year",
        [*columns, "VFI rate", "Sector rates", "Point rates"],
        dict(rows),
        3,
    )


def _lose(history: History, loss: Floats) -> History:
    """(52,) dB taken from the last field."""
    last = history.exams[-1]
    read = (np.array(last.sensitivity, float)[SEEING] - loss).clip(0).round()
    return replace(history, exams=(*history.exams[:-1], replace(last, sensitivity=cohort.as_points(read))))


def _patients(rng: Generator, histories: list[History], stroke: Mask, sudden: Mask) -> list[History]:
    """Each two eyes become one patient's. A stroke takes the same side, or quadrant, of both."""
    eyes = []
    for right in range(0, len(histories), 2):
        depth = rng.uniform(10, 30) * stroke[right] * (WIDE[:, 1] * rng.integers(-1, 2) >= 0)
        pair = [
            _lose(histories[right + left], depth * ((WIDE[:, 0] > 0) == left) + 5 * sudden[right + left])
            for left in (0, 1)
        ]
        eyes += [replace(pair[0], fellow=pair[1].exams), replace(pair[1], eye=Eye.OS, fellow=pair[0].exams)]
    return eyes


def _flags(rng: Generator, bundle: ModelBundle, count: int) -> tuple[Table, Table]:
    eyes, years = fields.draw(rng, 2 * count), fields.schedule(rng, count, _FLAG_TESTS).repeat(2, axis=0)
    stroke, (sudden, cataract) = (
        (rng.random(count) < 0.02).repeat(2),
        rng.random((2, 2 * count)) < [[0.02], [0.05]],
    )
    eyes = eyes._replace(
        rate=np.where(cataract, -rng.uniform(0.4, 1.2, 2 * count), eyes.rate),
        shape=np.where(cataract[:, None], 1, eyes.shape),
        knee_years=years[:, -1] - rng.uniform(1.5, 3, 2 * count),
        bend=eyes.bend * (years[:, -1] > 4) * ~cataract,
    )
    histories, true = cohort.histories(rng, eyes, years, scanned_share=0.5), cohort.truth(eyes, years)
    found = assess(_patients(rng, histories, stroke, sudden), bundle)
    age = eyes.age + years[:, -1]
    centre = fields.true_central_td(eyes, fields.true_td(eyes, years[:, -1:]))[:, 0] + central_normal(age)
    everyone, calm = np.ones(2 * count, bool), ~stroke & ~sudden
    scanned, rnfl_floor = np.array(
        [(bool(h.exams[0].values), h.exams[-1].values.get("rnfl_mean", 99) < 60) for h in histories]
    ).T
    recent = true.md_rate + true.bent * (1 - (years[:, -1] - eyes.knee_years) / years[:, -1])
    questions = {
        FlagCode.POSSIBLY_NEUROLOGICAL: ("a half or quadrant lost in both eyes", stroke, everyone),
        FlagCode.RAPID_WORSENING: ("losing 1 dB a year, overall or lately", recent < RAPID_DB_PER_YEAR, calm),
        FlagCode.ACCELERATION: ("steeper by 0.5 dB a year or more", true.bent <= -0.5, calm),
        FlagCode.PROGRESSION: ("true progression", true.progressing > 0, calm),
        FlagCode.SUDDEN_CHANGE: ("a stroke, or a step of 5 dB", ~calm, everyone),
        FlagCode.CENTRAL_LOSS: (
            "a true central defect",
            defect(centre - normal(Pattern.P10_2, age)) > 0,
            calm,
        ),
        FlagCode.RNFL_THINNING: ("true progression, if scanned", true.progressing > 0, calm & scanned),
        FlagCode.POSSIBLY_CATARACT: ("even loss of 0.4 dB a year or more", cataract, calm),
        FlagCode.AT_FLOOR: (
            "a true MD of -22 or worse",
            cohort.true_md(eyes, years)[:, -1] <= FLOOR_MD_DB,
            calm & ~rnfl_floor,
        ),
    }
    rows: dict[str, list[Cell]] = {}
    for code, (meaning, truth, among) in questions.items():
        flagged, truth = raised(found, code)[among], truth[among]
        rows[code] = [
            meaning,
            percent(truth),
            percent(flagged, truth),
            percent(truth, flagged),
            percent(flagged, ~truth),
            100 * flagged.mean(),
        ]
    columns = ["Flag", "Judged against", "Share", "Sensitivity", "Precision", "False alarms", "Per 100 eyes"]
    return Table(f"Flags after {_FLAG_TESTS} fields", columns, dict(rows), 1), _late_loss(rng, bundle, count)


def _late_loss(rng: Generator, bundle: ModelBundle, count: int) -> Table:
    rows: dict[str, list[Cell]] = {}
    for a_year in 1, 2:
        years, shares = np.tile(np.linspace(0, 10, 10 * a_year + 1), (count // 4, 1)), []
        for bend in -2.0, 0.0:
            eyes = fields.draw(rng, len(years))
            eyes = eyes._replace(rate=0 * eyes.rate, bend=0 * eyes.rate + bend, knee_years=0 * eyes.rate + 8)
            eyes = eyes._replace(shape=0.5 + eyes.shape / 2)
            shares.append(
                percent(raised(assess(cohort.histories(rng, eyes, years), bundle), FlagCode.ACCELERATION))
            )
        rows[str(a_year)] = [*shares]
    columns = ["Tests a year", "Flagged after two years at 2 dB a year", "Flagged if still stable"]
    return Table("Acceleration after eight stable years", columns, dict(rows))


def tables(bundle: ModelBundle, seed: int, count: int) -> list[Table]:
    rng = np.random.default_rng([seed, 1])  # a stream that training never draws from
    return [_rates(rng, bundle, count // 2), *_flags(rng, bundle, count // 2)]
