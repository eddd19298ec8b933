"""A few tests from either end of each eye's series, for every eye at once, with NaN where it has too few."""

import numpy as np

from ml.clinical.surface import Floats
from ml.models.places import Indexes

_BASELINE_TESTS = 5


def median(values: Floats) -> Floats:
    """Along axis 1, of what is not NaN. NumPy's own is slow, and warns where there is nothing."""
    ordered, count = np.sort(values, axis=1), (~np.isnan(values)).sum(axis=1, keepdims=True)
    low, high = (np.take_along_axis(ordered, at.clip(0), 1) for at in ((count - 1) // 2, count // 2))
    middle: Floats = (low + high)[:, 0] / 2
    return middle


class Windows:
    """Of a flat table whose rows are sorted by eye, then oldest first."""

    def __init__(self, eye: Indexes, eyes: int) -> None:
        self.tests = np.bincount(eye, minlength=eyes)
        self._end = self.tests.cumsum()[:, None]

    def back(self, values: Floats, first: int, last: int) -> Floats:
        """(eyes, tests, ...) from `first` to `last` tests before the newest, which is 0."""
        steps = np.arange(first, last + 1)
        return self._take(values, self._end - 1 - steps, steps < self.tests[:, None])

    def one(self, values: Floats, steps: int) -> Floats:
        return self.back(values, steps, steps)[:, 0]

    def first(self, values: Floats) -> Floats:
        """(eyes, tests, ...) the first three to five, never counting the newest two."""
        steps, tests = np.arange(_BASELINE_TESTS), self.tests[:, None]
        wanted = steps < np.minimum(tests - 2, np.maximum(tests // 2, 3))
        return self._take(values, self._end - tests + steps, wanted)

    def baseline(self, values: Floats) -> Floats:
        return median(self.first(values))

    @staticmethod
    def _take(values: Floats, rows: Indexes, wanted: np.ndarray) -> Floats:
        padded = np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)])
        return padded[np.where(wanted, rows, -1)]
