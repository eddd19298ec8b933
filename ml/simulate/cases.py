"""Textbook changes, laid over stable eyes, each with the priorities that glaucoma practice would accept.

A case keeps the eye's own 24-2s, with their noise and their dates, and nothing else of its history. The size,
place and onset of the change are drawn anew for each seed. The fitting priorities are model-labelled.
"""

from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from typing import NamedTuple
from zlib import crc32

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator
from numpy.typing import ArrayLike

from ml.clinical.exams import DAYS_PER_YEAR, NOT_SEEN, Exam, Eye, History
from ml.clinical.grids import Pattern
from ml.clinical.indices import indices
from ml.clinical.norms import REFERENCE_AGE
from ml.clinical.surface import Floats
from ml.clinical.trends import ESTABLISHED_TESTS, ESTABLISHED_YEARS
from ml.models.places import CENTRE, SEEING, WIDE, central_normal, similarity, wide_normal
from ml.results import FlagCode, Priority
from ml.simulate import cohort, fields, scans

_X, _Y = WIDE.T
_ECCENTRICITY = np.hypot(_X, _Y)


def wide_fields(history: History) -> list[Exam]:
    """The 24-2s that a change can be laid over: those with every sensitivity."""
    return [
        exam
        for exam in history.exams
        if exam.pattern is Pattern.P24_2
        and exam.id not in history.excluded
        and exam.sensitivity
        and all(exam.sensitivity[place] is not None for place in SEEING)
    ]


def can_carry(history: History) -> bool:
    """Whether the eye has enough fields to be called stable, and so to show a change against."""
    tests = wide_fields(history)
    return (
        len(tests) >= ESTABLISHED_TESTS
        and (tests[-1].day - tests[0].day).days >= ESTABLISHED_YEARS * DAYS_PER_YEAR
    )


class _Draft:
    """One eye while a change is laid over it. Arrays are (tests, 52), in right-eye orientation."""

    def __init__(self, rng: Generator, eye: Eye, days: list[date], ages: Floats, read: Floats) -> None:
        self.rng, self.eye, self.days, self.ages, self.read = rng, eye, days, ages, read
        self.years = ages - ages[0]
        self.values: list[dict[str, float]] = [{} for _ in days]
        self.md_alone = 0  # so many of the newest fields come without points
        self.others: list[Exam] = []
        self.fellow: _Draft | None = None

    def newest(self, tests: int | np.integer) -> Floats:
        """(tests, 1): 1 for the newest few, else 0."""
        return 1.0 * (np.arange(len(self.days)) >= len(self.days) - tests)[:, None]

    def lose(self, loss: ArrayLike) -> None:
        """A damaged point scatters more than a healthy one, so the loss brings its own noise."""
        usual = np.median(self.read, axis=0)
        variance = fields.retest_sd(usual - np.asarray(loss)) ** 2 - fields.retest_sd(usual) ** 2
        noise = 0.7 * np.sqrt(variance.clip(0)) * self.rng.standard_normal(self.read.shape)
        self.read = (self.read - np.asarray(loss) + noise).clip(0, 50).round()

    def record(self, name: str, values: ArrayLike) -> None:
        for test, value in zip(self.values, np.asarray(values, float).tolist(), strict=True):
            test[name] = value + 0.0

    def add_fellow(self) -> "_Draft":
        """A healthy other eye, tested on the same days."""
        eyes = _quiet_eyes(self.rng, self.rng.uniform(-2.5, -1.5, 1))._replace(age=self.ages[:1])
        read = cohort.wide_tests(self.rng, eyes, self.years[None])[0]
        self.fellow = _Draft(self.rng, self.eye.fellow, self.days, self.ages, read)
        return self.fellow

    def exams(self) -> tuple[Exam, ...]:
        tests = [
            _field(self.eye, day, age, read, values, test >= len(self.days) - self.md_alone)
            for test, (day, age, read, values) in enumerate(
                zip(self.days, self.ages, self.read, self.values, strict=True)
            )
        ]
        ordered = sorted(tests + self.others, key=lambda exam: exam.day)
        return tuple(replace(exam, id=f"{self.eye}-{index}") for index, exam in enumerate(ordered))


def _md(read: Floats, age: ArrayLike) -> Floats:
    if read.shape[-1] == len(CENTRE):
        return indices(Pattern.P10_2, read, age).md.round(2)
    return indices(Pattern.P24_2, cohort.on_grid(read), age).md.round(2)


def _field(eye: Eye, day: date, age: float, read: Floats, values: dict[str, float], md_alone: bool) -> Exam:
    pattern = Pattern.P10_2 if len(read) == len(CENTRE) else Pattern.P24_2
    if md_alone:
        return Exam(eye, day, values=values | {"md": float(_md(read, age))}, pattern=pattern)
    points = cohort.as_points(np.where(read > 0, read, NOT_SEEN))
    return Exam(eye, day, values=values, pattern=pattern, sensitivity=points)


def _quiet_eyes(rng: Generator, severity: Floats) -> fields.Eyes:
    """Eyes that do not change, and that take the test no worse than most."""
    eyes, none = fields.draw(rng, len(severity), fields.glaucomatous(rng, severity)), np.zeros(len(severity))
    return eyes._replace(
        rate=none,
        bend=none,
        drift=none,
        visit_noise=eyes.visit_noise.clip(max=0.7),
        point_noise=eyes.point_noise.clip(max=1.1),
    )


def stable_eyes(count: int, seed: int) -> list[History]:
    """Simulated eyes with early loss or none, and six to nine fields at six to twelve months."""
    rng, eyes = np.random.default_rng([seed, 2]), []
    for _ in range(count):
        gaps = rng.uniform(0.5, 1) * rng.uniform(0.85, 1.15, (1, rng.integers(6, 10)))
        eyes += cohort.histories(rng, _quiet_eyes(rng, rng.uniform(-2, -0.3, 1)), gaps.cumsum(1) - gaps[0, 0])
    return eyes


# The wide field


def _glaucoma_shape(eye: _Draft) -> Floats:
    """(52,) with a mean of 1: partly diffuse, and deeper in one hemifield and towards the nose."""
    focal = (_Y * eye.rng.choice([-1, 1]) > 0) * (1 - _X / 40) * eye.rng.uniform(0.7, 1.3, len(WIDE))
    share = eye.rng.uniform(0.1, 0.6)
    shape: Floats = 1 - share + share * focal / focal.mean()
    return shape


def _steady_loss(eye: _Draft) -> None:
    """Over a long series the loss begins late, or the field would reach the floor."""
    rate = eye.rng.uniform(1.25, 4)
    onset = max(eye.years[-1] - 16 / rate, 0)
    eye.lose(rate * (eye.years - onset).clip(0)[:, None] * _glaucoma_shape(eye))


def _confirmed_fall(eye: _Draft) -> None:
    fall = eye.rng.uniform(5, 9) * eye.newest(2) + eye.rng.uniform(0, 4) * eye.newest(1)
    eye.lose(fall * _glaucoma_shape(eye))


def _false_positives_hide_loss(eye: _Draft) -> None:
    _confirmed_fall(eye)
    rates = eye.rng.integers(0, 7, len(eye.days))
    rates[-2:] = eye.rng.integers(15, 30, 2)
    eye.record("false_positive_pct", rates)


def _newest_as_md_alone(eye: _Draft) -> None:
    _confirmed_fall(eye)
    eye.md_alone = 2
    if eye.rng.random() < 0.5:  # some hospitals send MD beside the points, and some do not
        eye.record("md", _md(eye.read, eye.ages))


def _improving(eye: _Draft) -> None:
    eye.lose(eye.rng.uniform(4, 9) * (1 - eye.years / eye.years[-1])[:, None])


def _paracentral(eye: _Draft, tests: int) -> None:
    """One of the four points by fixation that still sees, and one to three of its neighbours."""
    inner = np.flatnonzero(_ECCENTRICITY < 5)
    seeing = np.median(eye.read[:, inner], axis=0)
    core = eye.rng.choice(inner[seeing >= min(25, seeing.max())])
    apart = np.hypot(*(WIDE - WIDE[core]).T) + eye.rng.random(len(WIDE))
    apart[(_Y * _Y[core] < 0) | (_ECCENTRICITY > 10)] = np.inf
    scotoma = apart <= np.sort(apart)[eye.rng.integers(1, 4)]
    eye.lose(eye.rng.uniform(15, 28) * scotoma * eye.newest(tests))


def _arcuate(eye: _Draft) -> None:
    """Along one bundle of fibres, in the hemifield that has more to lose."""
    usual = np.median(eye.read - wide_normal(eye.ages), axis=0)
    half = 1 if usual[_Y > 0].mean() - usual[_Y < 0].mean() + eye.rng.normal(0, 1) > 0 else -1
    core = np.array([[eye.rng.choice([-15, -9, -3]), half * eye.rng.choice([9, 15])]], float)
    alike = similarity(core, WIDE, 60, 20)[0]
    bundle = alike >= np.sort(alike)[-eye.rng.integers(6, 12)]
    eye.lose(eye.rng.uniform(10, 20) * bundle * eye.newest(eye.rng.integers(2, 4)))


def _end_stage(eye: _Draft) -> None:
    """Unchanged, with an island by fixation or in the temporal field, whose edge may lie near the midline."""
    for one in eye, eye.add_fellow():
        central = eye.rng.choice([0, 5, 10]) > _ECCENTRICITY
        temporal = (eye.rng.choice([3, 9, 15]) <= _X) & (_Y * eye.rng.choice([-1, 0]) >= 0)
        island = central | (temporal & (eye.rng.random() < 0.7 or not central.any()))
        one.lose(np.where(island, eye.rng.uniform(6, 16, len(WIDE)), eye.rng.uniform(33, 42)))


# The 10-2


def _ten_twos_worsen(eye: _Draft, md_alone: bool) -> None:
    rng, span = eye.rng, min(eye.years[-1], eye.rng.uniform(2.5, 4))
    years = np.linspace(0, span, rng.integers(4, 7))
    ages = eye.ages[-1] - span + years
    td = np.median(eye.read - wide_normal(eye.ages), axis=0)[None]
    taker = _quiet_eyes(rng, np.zeros(1))._replace(td=td, age=ages[:1])
    shape = 1 + rng.uniform(0, 0.8) * np.sign(CENTRE[:, 1]) * rng.choice([-1, 1])
    true = fields.true_central_td(taker, td[None]) + central_normal(ages)
    read = fields.measure(rng, taker, true - rng.uniform(2, 3) * years[:, None] * shape, years[None])[0]
    eye.others += [
        _field(eye.eye, cohort.day(when - span, eye.days[-1]), age, test, {}, md_alone)
        for when, age, test in zip(years, ages, read, strict=True)
    ]


# The vertical midline


def _half(eye: _Draft, temporal: bool, tests: int | np.integer, depth: Floats | float) -> None:
    eye.lose(depth * ((_X > 0) == temporal) * eye.newest(tests))


def _temporal_hemianopia(eye: _Draft, fellow: str) -> None:
    _half(eye, True, eye.rng.integers(1, 3), eye.rng.uniform(14, 32))
    if fellow != "absent":
        other = eye.add_fellow()
        if fellow == "blind":
            other.lose(45.0)
            other.record("acuity_logmar", np.full(len(eye.days), 2.3))


def _junctional(eye: _Draft) -> None:
    """The upper temporal quadrant of this eye, and the centre of the other."""
    onset = eye.newest(eye.rng.integers(1, 3))
    eye.lose(eye.rng.uniform(14, 30) * ((_X > 0) & (_Y > 0)) * onset)
    eye.add_fellow().lose(eye.rng.uniform(15, 30) * (eye.rng.uniform(10, 20) > _ECCENTRICITY) * onset)


def _homonymous(eye: _Draft, old: bool) -> None:
    """The same half of both fields, or the same quadrant."""
    tests, temporal = len(eye.days) if old else eye.rng.integers(1, 3), eye.rng.random() < 0.5
    depth = eye.rng.uniform(14, 32) * (_Y * eye.rng.choice([-1, 0, 0, 1]) >= 0)
    _half(eye, temporal, tests, depth)
    _half(eye.add_fellow(), not temporal, tests, depth)


# Artefacts, each in the newest field alone


def _rim(eye: _Draft) -> None:
    """A trial lens that is off centre hides the edge, all round or on one side."""
    turn = np.arctan2(_Y, _X) - eye.rng.uniform(-np.pi, np.pi)
    edge = (_ECCENTRICITY > 20) & (np.cos(turn) > eye.rng.uniform(-1.3, -0.2))
    eye.lose(eye.rng.uniform(15, 30) * edge * eye.newest(1))


def _lid(eye: _Draft) -> None:
    rows = (_Y >= 21) + eye.rng.uniform(0.4, 1) * (_Y == 15)
    eye.lose(eye.rng.uniform(15, 30) * rows * eye.newest(1))


def _cloverleaf(eye: _Draft) -> None:
    """Attention lasts for the four points that are tested first, and a little round them."""
    from_seed = np.hypot(np.abs(_X) - 9, np.abs(_Y) - 9)
    fading = np.interp(from_seed, (0, 6, 9), (0, eye.rng.uniform(0.3, 1), 1))
    eye.lose(eye.rng.uniform(12, 25) * fading * eye.newest(1))
    eye.values[-1]["false_negative_pct"] = float(eye.rng.integers(10, 45))


def _inattention(eye: _Draft) -> None:
    lapses = eye.rng.exponential(eye.rng.uniform(2, 5), len(WIDE))
    eye.lose((eye.rng.uniform(2, 5) + lapses) * eye.newest(1))
    rates = eye.rng.integers(0, 8, len(eye.days))
    rates[-1] = eye.rng.integers(30, 50)
    eye.record("false_negative_pct", rates)


def _trigger_happy(eye: _Draft) -> None:
    pressed = eye.rng.random(len(WIDE)) < eye.rng.uniform(0.2, 0.5)
    raised = eye.read[-1] + eye.rng.uniform(1, 3)
    eye.read[-1] = np.where(pressed, eye.rng.uniform(37, 48, len(WIDE)), raised).clip(max=50).round()
    eye.values[-1]["false_positive_pct"] = float(eye.rng.integers(15, 45))


# Pressure, acuity and the fovea


def _pressures(eye: _Draft, newest: tuple[int, int] | None = None) -> None:
    mmhg = (eye.rng.uniform(12, 18) + eye.rng.normal(0, 2, len(eye.days))).clip(8).round()
    if newest:
        mmhg[-1] = eye.rng.integers(*newest, endpoint=True)
    eye.record("iop", mmhg)


def _acuity(eye: _Draft, fall: ArrayLike = 0.0) -> None:
    """In whole lines of the chart."""
    logmar = eye.rng.uniform(-0.05, 0.3) + eye.rng.normal(0, 0.05, len(eye.days))
    eye.record("acuity_logmar", (logmar + np.ravel(np.asarray(fall))).round(1))


def _fovea(eye: _Draft, fall: ArrayLike = 0.0) -> None:
    db = eye.rng.uniform(32, 37) + eye.rng.normal(0, 1.6, len(eye.days))
    eye.record("fovea", (db - np.ravel(np.asarray(fall))).clip(0).round())


def _acuity_falls(eye: _Draft) -> None:
    _acuity(eye, eye.rng.uniform(0.6, 1.3) * eye.newest(1))
    if eye.rng.random() < 0.5:
        _fovea(eye, eye.rng.uniform(10, 25) * eye.newest(1))


def _acuity_slips(eye: _Draft) -> None:
    _acuity(eye, eye.rng.uniform(0.3, 0.45) * eye.newest(2))


def _fovea_falls(eye: _Draft) -> None:
    _fovea(eye, eye.rng.uniform(17, 28) * eye.newest(1))


# Structure


def _scanned(eye: _Draft, device: str, parts: Sequence[str] = (), um: tuple[float, float] = (0, 0)) -> None:
    """Five or six yearly scans, in which one of `parts` loses so many um a year."""
    days = [cohort.day(-back, eye.days[-1]) for back in reversed(range(eye.rng.integers(5, 7)))]
    thinning = {str(eye.rng.choice(parts)): eye.rng.uniform(*um)} if parts else {}
    eye.others += scans.series(eye.rng, eye.eye, days, device, thinning)


def _ordinary_care(eye: _Draft) -> None:
    _scanned(eye, scans.CIRRUS if eye.rng.random() < 0.5 else scans.SPECTRALIS)
    for measure in _pressures, _acuity, _fovea, _Draft.add_fellow:
        measure(eye)


class Kind(NamedTuple):
    fitting: frozenset[Priority]
    lay: Callable[[_Draft], None]
    changed: bool = True  # so it must never be called stable
    wrong_flag: FlagCode | None = None  # no answer with this flag fits

    def fits(self, priority: Priority | None, flags: Sequence[FlagCode]) -> bool:
        return priority in self.fitting and self.wrong_flag not in flags


_URGENT, _REVIEW, _REPEAT = (frozenset({p}) for p in (Priority.URGENT, Priority.REVIEW, Priority.REPEAT))
_NO_TASK = frozenset({Priority.WATCH, Priority.STABLE})
_POLES = ("rnfl_superior", "rnfl_inferior")
_ARCUATE_SECTORS = ("rnfl6_superotemporal", "rnfl6_inferotemporal")

KINDS: dict[str, Kind] = {
    "steady loss": Kind(_REVIEW, _steady_loss),
    "confirmed fall": Kind(_REVIEW, _confirmed_fall),
    "false positives hide loss": Kind(_REVIEW, _false_positives_hide_loss),
    "newest fields as MD alone": Kind(_REVIEW, _newest_as_md_alone),
    "paracentral scotoma, once": Kind(_REPEAT, partial(_paracentral, tests=1)),
    "paracentral scotoma, confirmed": Kind(_REVIEW, partial(_paracentral, tests=2)),
    "new arcuate defect": Kind(_REVIEW, _arcuate),
    "10-2s worsen": Kind(_REVIEW, partial(_ten_twos_worsen, md_alone=False)),
    "10-2s worsen, MD alone": Kind(_REVIEW, partial(_ten_twos_worsen, md_alone=True)),
    "temporal hemianopia, fellow normal": Kind(_URGENT, partial(_temporal_hemianopia, fellow="normal")),
    "temporal hemianopia, fellow blind": Kind(_URGENT, partial(_temporal_hemianopia, fellow="blind")),
    "temporal hemianopia, fellow absent": Kind(_URGENT, partial(_temporal_hemianopia, fellow="absent")),
    "junctional": Kind(_URGENT, _junctional),
    "homonymous, new": Kind(_URGENT, partial(_homonymous, old=False)),
    "homonymous, old": Kind(_REVIEW, partial(_homonymous, old=True), changed=False),
    "lens rim": Kind(_REPEAT, _rim),
    "lid": Kind(_REPEAT, _lid),
    "cloverleaf": Kind(_REPEAT, _cloverleaf),
    "inattention": Kind(_REPEAT, _inattention),
    "trigger-happy": Kind(_REPEAT, _trigger_happy),
    "very high pressure": Kind(_URGENT, partial(_pressures, newest=(40, 62))),
    "high pressure": Kind(_REVIEW, partial(_pressures, newest=(30, 39))),
    "very low pressure": Kind(_URGENT | _REVIEW, partial(_pressures, newest=(1, 5))),
    "acuity falls far": Kind(_URGENT | _REVIEW, _acuity_falls),
    "acuity falls, confirmed": Kind(_REVIEW, _acuity_slips),
    "fovea falls far": Kind(_URGENT | _REVIEW, _fovea_falls),
    "RNFL quadrant thins": Kind(_REVIEW, partial(_scanned, device=scans.CIRRUS, parts=_POLES, um=(4, 6))),
    "RNFL sector thins": Kind(
        _REVIEW, partial(_scanned, device=scans.SPECTRALIS, parts=_ARCUATE_SECTORS, um=(4, 6))
    ),
    "ganglion cells thin": Kind(
        _REVIEW, partial(_scanned, device=scans.CIRRUS, parts=["gcipl_mean"], um=(2, 3.5))
    ),
    "improving": Kind(_NO_TASK, _improving, changed=False),
    "unchanged": Kind(_NO_TASK, lambda eye: None, changed=False),
    "unchanged, with OCT, pressure and acuity": Kind(_NO_TASK, _ordinary_care, changed=False),
    "unchanged, end-stage": Kind(
        _NO_TASK, _end_stage, changed=False, wrong_flag=FlagCode.POSSIBLY_NEUROLOGICAL
    ),
}


def lay(kind: str, stable: History, seed: int) -> History:
    """The eye with a change of this kind, and with the other eye where that matters. See `can_carry`."""
    if not can_carry(stable):
        raise ValueError(f"A case needs {ESTABLISHED_TESTS} full 24-2s over {ESTABLISHED_YEARS:.0f} years.")
    rng, tests = np.random.default_rng([seed, crc32(kind.encode())]), wide_fields(stable)
    days = [exam.day for exam in tests]
    born = stable.birth_date or cohort.day(-REFERENCE_AGE, days[0])
    ages = np.array([(day - born).days for day in days]) / DAYS_PER_YEAR
    read = np.array([exam.sensitivity for exam in tests], float)[:, SEEING].clip(0)
    eye = _Draft(rng, stable.eye if rng.random() < 0.5 else stable.eye.fellow, days, ages, read)
    KINDS[kind].lay(eye)
    return History(eye.eye, eye.exams(), born, stable.sex, fellow=eye.fellow.exams() if eye.fellow else ())
