"""A believable clinic of simulated patients, with every kind of eye that Isopter speaks about."""

from datetime import date, timedelta
from enum import Enum, auto

import numpy as np
from msgspec.structs import replace
from numpy.random import Generator

from ml.clinical.exams import NOT_SEEN, SECTORS, Exam, Eye, History, Sex, Strategy
from ml.clinical.grids import Pattern
from ml.clinical.indices import indices
from ml.clinical.surface import Floats
from ml.models.encode import RNFL_FLOORS_UM
from ml.models.places import WIDE, WIDE_SECTORS
from ml.simulate import cohort, fields
from ml.simulate.fields import Eyes


class Story(Enum):
    STABLE = auto()
    PROGRESSING = auto()
    RAPID = auto()
    ACCELERATING = auto()
    ADVANCED = auto()
    CATARACT = auto()
    HOMONYMOUS = auto()
    MD_ONLY = auto()
    SINGLE_TEST = auto()
    UNRELIABLE = auto()
    STRATEGY_CHANGE = auto()


# After one patient of each story, the rest are drawn with these weights.
_WEIGHTS = dict.fromkeys(Story, 3.0) | {
    Story.STABLE: 55,
    Story.PROGRESSING: 14,
    Story.ACCELERATING: 1.5,
    Story.HOMONYMOUS: 0,
    Story.SINGLE_TEST: 6,
}
# The range of the worse eye's severity, and of its rate in dB a year.
_COURSES = dict.fromkeys(Story, ((-1.6, 0.0), (0.0, 0.0))) | {
    Story.PROGRESSING: ((-0.5, 0.3), (-0.9, -0.4)),
    Story.RAPID: ((-0.4, 0.0), (-2.6, -1.8)),
    Story.ACCELERATING: ((-0.4, 0.1), (0.0, 0.0)),
    Story.ADVANCED: ((2.0, 2.5), (-0.4, 0.0)),
    Story.CATARACT: ((-1.8, -1.2), (-1.15, -0.95)),
    Story.HOMONYMOUS: ((-1.8, -1.4), (0.0, 0.0)),
    Story.MD_ONLY: ((-0.5, 0.6), (-0.8, 0.0)),
}
_HEALTHY_SECTOR_SHARE = (0.72, 1.34, 1.08, 0.78, 1.1, 1.42)  # of the mean RNFL, in the order of SECTORS
_SECTOR_WIDTH_DEG = (90, 40, 40, 110, 40, 40)


def _eyes(rng: Generator, story: Story, years: Floats) -> Eyes:
    """The worse eye, then its fellow."""
    severities, rates = _COURSES[story]
    severity, rate = rng.uniform(*severities), rng.uniform(*rates)
    eyes = fields.draw(rng, 2, fields.glaucomatous(rng, severity - np.array([0, rng.uniform(0.3, 1.4)])))
    return eyes._replace(
        age=np.full(2, rng.uniform(48, 80)),
        rate=rate * np.array([1, rng.uniform(0, 0.35)]),
        shape=np.ones_like(eyes.shape) if story is Story.CATARACT else 0.45 + 0.55 * eyes.shape,
        bend=np.array([-2.8 * (story is Story.ACCELERATING), 0]),
        knee_years=np.full(2, years[-1] - 2.2),
        drift=np.zeros(2),
        visit_noise=eyes.visit_noise.clip(max=0.7),
        point_noise=eyes.point_noise.clip(max=1.1),
    )


def _field(rng: Generator, eye: Eye, day: date, age: float, read: Floats, strategy: Strategy) -> Exam:
    pattern = Pattern.P24_2 if len(read) == len(WIDE) else Pattern.P10_2
    found = indices(pattern, cohort.on_grid(read) if pattern is Pattern.P24_2 else read, age)
    md = float(found.md)
    values = {
        "md": round(md, 2),
        "psd": round(float(found.psd), 2),
        "fovea": float(round(rng.normal(36 + md / 6, 1.2))),
        "duration_s": float(
            round((170 if strategy is Strategy.SITA_FASTER else 320) * (1 - md / 60) + rng.normal(0, 15))
        ),
        "false_positive_pct": float(min(rng.poisson(2.5), 12)),
        "false_negative_pct": float(rng.poisson(2 - min(md, 0) / 3)),
        "fixation_loss_pct": float(min(rng.poisson(5), 18)),
    }
    if pattern is Pattern.P24_2:
        values["vfi"] = float(round(float(found.vfi)))
    points = cohort.as_points(np.where(read > 0, read, NOT_SEEN))
    return Exam(eye, day, values=values, pattern=pattern, sensitivity=points, strategy=strategy)


def _scan(rng: Generator, eye: Eye, day: date, mean: float, td: Floats) -> Exam:
    loss = np.array([td[sector == WIDE_SECTORS].mean() for sector in range(len(SECTORS))]).clip(-25, 0)
    shares = np.array(_HEALTHY_SECTOR_SHARE) * (0.5 + 0.5 * 10 ** (loss / 18))
    sectors = mean * shares / np.average(shares, weights=_SECTOR_WIDTH_DEG) + rng.normal(0, 2, len(SECTORS))
    values = {f"rnfl6_{name}": float(round(value)) for name, value in zip(SECTORS, sectors, strict=True)}
    values["rnfl_mean"], values["oct_signal"] = float(round(mean)), float(rng.integers(7, 11))
    values["cup_disc_ratio"] = round(float(np.clip(1.45 - mean / 105, 0.3, 0.95)), 2)
    values["gcipl_mean"] = float(round(18 + 0.66 * mean))
    return Exam(eye, day, values=values, device="Cirrus HD-OCT")


def _visit_years(rng: Generator, story: Story) -> Floats:
    tests = {Story.SINGLE_TEST: 1, Story.ACCELERATING: 16, Story.CATARACT: 10, Story.RAPID: 9}.get(story)
    gaps = rng.uniform(0.42, 0.72, tests or rng.integers(5, 13))
    years: Floats = gaps.cumsum() - gaps[0]
    return years


def _patient(rng: Generator, story: Story, number: int, today: date) -> tuple[History, ...]:
    years = _visit_years(rng, story)
    eyes, both = _eyes(rng, story, years), np.stack([years, years])
    sides = (Eye.OD, Eye.OS) if rng.random() < 0.5 else (Eye.OS, Eye.OD)
    recent = number < len(Story) or rng.random() < 0.9
    first = cohort.day(
        -years[-1], today - timedelta(int(rng.integers(1, 120) if recent else rng.integers(400, 1100)))
    )
    wide, central = cohort.wide_tests(rng, eyes, both), cohort.central_tests(rng, eyes, both)
    td = fields.true_td(eyes, both)
    rnfl = fields.mean_rnfl(rng, cohort.true_md(eyes, both), both, RNFL_FLOORS_UM["cirrus"])
    scanned = story is not Story.MD_ONLY and rng.random() < 0.75
    unreliable = len(years) - int(rng.integers(1, 3)) if story is Story.UNRELIABLE else -1

    exams: list[list[Exam]] = [[], []]
    for row, side in enumerate(sides):
        usual_iop, cct = rng.normal(15.5, 2) - 2 * eyes.rate[row], float(round(rng.normal(540, 30)))
        followed_centrally = story is not Story.MD_ONLY and cohort.true_md(eyes, both)[row, 0] < -5
        for test, when in enumerate(years):
            day, age, read = cohort.day(when, first), eyes.age[row] + when, wide[row, test]
            faster = story is Story.STRATEGY_CHANGE and test >= len(years) - 2
            strategy = Strategy.SITA_FASTER if faster else Strategy.SITA_STANDARD
            if story is Story.HOMONYMOUS and test == len(years) - 1:  # the left half of both fields
                lost = (WIDE[:, 0] < 0) == (side is Eye.OD)
                read = np.where(lost, (read - rng.normal(27, 4, len(read))).clip(0).round(), read)
            too_eager = test == unreliable and row == 0
            field = _field(rng, side, day, age, read + 4 * too_eager + faster * (read > 0), strategy)
            if too_eager:
                field.values["false_positive_pct"] = float(rng.integers(18, 36))
            if story is Story.MD_ONLY:
                field = Exam(
                    side, day, values={k: field.values[k] for k in ("md", "psd")}, pattern=field.pattern
                )
            acuity = rng.normal(0.06, 0.04) + (0.06 * when if story is Story.CATARACT and row == 0 else 0)
            clinical = {
                "iop": float(round(usual_iop + rng.normal(0, 1.8))),
                "acuity_logmar": round(float(acuity), 1) + 0.0,
            }
            exams[row] += [field, Exam(side, day, values=clinical | ({"cct": cct} if test == 0 else {}))]
            if (len(years) - test) % 2:
                if scanned:
                    exams[row].append(_scan(rng, side, day, rnfl[row, test], td[row, test]))
                if followed_centrally:
                    exams[row].append(_field(rng, side, day, age, central[row, test], strategy))

    named = [
        tuple(replace(exam, id=f"SIM{number}-{exam.eye}-{index}") for index, exam in enumerate(own))
        for own in exams
    ]
    born, sex = cohort.day(-eyes.age[0], first), Sex.FEMALE if rng.random() < 0.55 else Sex.MALE
    rows = sorted(range(2), key=sides.__getitem__)
    return tuple(History(sides[row], named[row], born, sex, fellow=named[1 - row]) for row in rows)


def clinic(patients: int, seed: int, today: date) -> list[tuple[History, ...]]:
    """Each patient's right and left eye. The first patients follow `Story`, one of each, in its order."""
    rng, stories = np.random.default_rng(seed), list(Story)
    weights = np.array([_WEIGHTS[story] for story in stories])
    drawn = rng.choice(len(stories), patients, p=weights / weights.sum())
    return [
        _patient(rng, stories[number if number < len(stories) else drawn[number]], number, today)
        for number in range(patients)
    ]
