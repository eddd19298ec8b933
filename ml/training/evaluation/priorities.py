"""The priorities that real eyes get, and that they get once a textbook change is laid over them."""

from collections import Counter
from collections.abc import Collection, Sequence
from itertools import cycle, islice

import numpy as np

from ml.assess import assess
from ml.clinical.exams import History
from ml.clinical.grids import Pattern
from ml.clinical.indices import indices
from ml.clinical.series import years_since_first
from ml.clinical.staging import MODERATE_MD
from ml.models.bundle import ModelBundle
from ml.results import Assessment, Priority
from ml.selection import has_points
from ml.simulate import cases
from ml.training.cases import Patients, slope
from ml.training.figures import Cell, Table

FEWEST_REAL_EYES = 20
FLAT_DB_PER_YEAR, STEADY_DB = 0.25, 2.0
EARLY_AND_STABLE = (
    f"An early, stable eye has five or more full 24-2s over two years or more, every MD above "
    f"{MODERATE_MD:.0f} dB and within {STEADY_DB:.0f} dB of their mean, and a plain MD slope within "
    f"{FLAT_DB_PER_YEAR} dB a year of zero."
)


def is_early_and_stable(history: History) -> bool:
    if not cases.can_carry(history):
        return False
    tests = cases.wide_fields(history)
    ages = np.array([history.age(exam.day) for exam in tests], float)
    md = indices(Pattern.P24_2, np.array([exam.sensitivity for exam in tests], float), ages).md
    return bool(
        md.min() > MODERATE_MD
        and np.abs(md - md.mean()).max() <= STEADY_DB
        and abs(slope(years_since_first(tests), md)) <= FLAT_DB_PER_YEAR
    )


def _shares(found: Sequence[Assessment]) -> list[Cell]:
    counts = Counter(eye.priority for eye in found)
    return [f"{counts[priority] / len(found):.1%}" for priority in Priority]


def real_eyes(histories: Sequence[History], bundle: ModelBundle) -> Table:
    pointed = [history for history in histories if any(map(has_points, history.exams))]
    found = assess(pointed, bundle)
    groups = {
        "All with points": found,
        "Early and stable": [
            eye for eye, own in zip(found, pointed, strict=True) if is_early_and_stable(own)
        ],
    }
    rows: dict[str, Sequence[Cell]] = {
        name: [len(eyes), *_shares(eyes)] for name, eyes in groups.items() if eyes
    }
    return Table("Priorities of the eyes given", ["Eyes", "Count", *Priority], rows)


def textbook_cases(
    histories: Sequence[History],
    bundle: ModelBundle,
    seed: int = 0,
    count: int = 100,
    kinds: Collection[str] = cases.KINDS,
) -> Table:
    """`count` cases of each kind, over the early, stable eyes among `histories` if there are enough."""
    real = [history for history in histories if is_early_and_stable(history)]
    if len(real) >= FEWEST_REAL_EYES:
        stable = [real[index] for index in np.random.default_rng(seed).permutation(len(real))[:count]]
        source = f"{len(stable)} of the early, stable eyes given"
    else:
        stable, source = cases.stable_eyes(count, seed), "simulated eyes"
    rows: dict[str, Sequence[Cell]] = {}
    for name in kinds:
        kind, eyes = cases.KINDS[name], enumerate(islice(cycle(stable), count), seed * count)
        found = assess([cases.lay(name, eye, number) for number, eye in eyes], bundle)
        fitting = np.mean([kind.fits(eye.priority, [flag.code for flag in eye.flags]) for eye in found])
        wanted = " or ".join(priority for priority in Priority if priority in kind.fitting)
        rows[name] = [wanted, f"{fitting:.1%}", *_shares(found)]
    title = f"Textbook cases: {count} of each kind, laid over {source}"
    return Table(title, ["Kind", "Should be", "Fitting", *Priority], rows)


def report(patients: Patients, bundle: ModelBundle, seed: int = 0, count: int = 100) -> str:
    """Both tables as Markdown. It needs no other part of the evaluation."""
    histories = [history for _, history in patients]
    tables = real_eyes(histories, bundle), textbook_cases(histories, bundle, seed, count)
    return "\n\n".join([EARLY_AND_STABLE, *(table.markdown() for table in tables if table.rows)])
