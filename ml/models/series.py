"""Sums and least-squares lines over flat tables of tests, for every eye at once."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def sent(values: ArrayLike, like: Tensor) -> Tensor:
    """To the device of `like`, without waiting for it, and in its precision unless they are integers."""
    found = torch.from_numpy(np.asarray(values))
    return found.to(like.device, like.dtype if found.is_floating_point() else None, non_blocking=True)


class Line(NamedTuple):
    """All are (eyes, columns), or broadcast to that. An eye without values has zeros."""

    tests: Tensor
    mean_years: Tensor
    mean: Tensor
    spread: Tensor  # the sum of squared times about their mean, which is what pins a slope down
    moment: Tensor  # the sum of time x value, both about their means
    squares: Tensor  # the sum of squared values about their mean

    def slope(self, shrinkage: float = 1e-6) -> Tensor:
        return self.moment / (self.spread + shrinkage)

    def residual_squares(self) -> Tensor:
        return (self.squares - self.slope() * self.moment).clamp(min=0)

    def residual_sd(self, prior_sd: Tensor | float = 0.0, prior_tests: float = 1e-6) -> Tensor:
        freedom = (self.tests - 2).clamp(min=0)
        return ((self.residual_squares() + prior_tests * prior_sd**2) / (freedom + prior_tests)).sqrt()

    def column(self, index: int) -> "Line":
        return Line(*(part[:, index if part.shape[1] > 1 else 0] for part in self))


class Series:
    """The times of a flat table whose rows are sorted by eye, then oldest first."""

    def __init__(self, eye: Tensor, years: Tensor, eyes: int) -> None:
        self.eye, self.years, self.eyes = eye, years[:, None], eyes
        # Not bincount, which would wait for a GPU to say how long its answer is.
        self.tests = eye.new_zeros(eyes).index_add_(0, eye, torch.ones_like(eye))
        self._end = self.tests.cumsum(0)

    def total(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.eyes, values.shape[1]).index_add_(0, self.eye, values)

    def mean(self, values: Tensor, weights: Tensor) -> Tensor:
        return self.total(values * weights) / self.total(weights).clamp(min=1e-30)

    def back(self, values: Tensor, steps: int | Tensor) -> Tensor:
        """The row `steps` before each eye's last, or its first if it has too few; 0 if it has none."""
        if not len(values):
            return values.new_zeros(self.eyes, values.shape[1])
        row = torch.maximum(self._end - 1 - steps, self._end - self.tests).clamp(max=len(values) - 1)
        return values[row] * (self.tests > 0)[:, None]

    def first(self, values: Tensor) -> Tensor:
        return self.back(values, self.tests)

    def line(self, values: Tensor, *, gaps: bool = False) -> Line:
        """With `gaps`, each column is fitted to its own values that are not NaN."""
        present = (~values.isnan()).to(values.dtype) if gaps else torch.ones_like(self.years)
        values = values.nan_to_num() if gaps else values
        tests = self.total(present)
        mean_years = self.total(present * self.years) / tests.clamp(min=1)
        mean = self.total(values) / tests.clamp(min=1)
        years, centred = (self.years - mean_years[self.eye]) * present, values - mean[self.eye]
        centred = centred * present if gaps else centred
        return Line(tests, mean_years, mean, *map(self.total, (years**2, years * centred, centred**2)))
