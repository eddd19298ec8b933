"""GLAM's inputs and labels: padded series of total deviations, and their least-squares slopes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ml.clinical.exams import Sex
from ml.clinical.grids import Pattern
from ml.clinical.regression import fit_lines
from ml.clinical.surface import Floats
from ml.papers.cohort import Patient, followed, require
from ml.papers.learning import Batch, tensor

# The paper clips total deviation at 0 under UWHVF's norms, which lie this far above ours.
UWHVF_NORM_GAP_DB = 2.07


class Eyes(NamedTuple):
    patients: NDArray[np.str_]
    years: Floats  # (eyes, visits) since the first test, NaN past the last
    td: Floats  # (eyes, visits, 54)
    md: Floats  # (eyes, visits): the paper's proxy, the plain mean of total deviation
    age: Floats
    male: NDArray[np.bool_]

    def take(self, chosen: NDArray[np.bool_]) -> "Eyes":
        return Eyes._make(part[chosen] for part in self)

    def visits(self, kept: NDArray[np.bool_], backwards: NDArray[np.bool_] | bool = False) -> "Eyes":
        """The same eyes with only these visits, and time reversed where asked."""
        years = np.where(kept, self.years, np.nan) * np.where(backwards, -1, 1).reshape(-1, 1)
        eye, order = np.arange(len(years))[:, None], np.argsort(years, axis=1)
        years = years[eye, order]
        md = np.where(np.isnan(years), np.nan, self.md[eye, order])
        return self._replace(years=years - years[:, :1], td=self.td[eye, order], md=md)

    @property
    def tests(self) -> NDArray[np.intp]:
        tests: NDArray[np.intp] = (~np.isnan(self.years)).sum(axis=1)
        return tests

    def rates(self) -> Floats:
        """(eyes, 2): the labels."""
        vfi = np.clip(100 + 2 * self.md, 0, 100)
        return fit_lines(self.years.T, np.stack([self.md.T, vfi.T], axis=-1)).slope

    def eligible(self) -> "Eyes":
        rate = self.rates()[:, 0]
        return self.take((np.nanmax(self.years, axis=1) >= 1) & (rate >= -10) & (rate <= 5))

    def inputs(self) -> Batch:
        span = np.nanmax(self.years, axis=1)
        clinical = [
            (self.age - 40) / 50,
            self.male,
            (self.tests - 3) / 17,
            span / 20,
            (self.md[:, 0] + 35) / 35,
        ]
        fields = (np.clip(np.nan_to_num(self.td), -35, 0) + 35) / 35
        dates = np.nan_to_num(self.years - np.nanmean(self.years, axis=1, keepdims=True)) / 5
        return tensor(fields), tensor(dates), torch.tensor(self.tests), tensor(np.column_stack(clinical))

    def examples(self) -> Batch:
        return *self.inputs(), tensor(self.rates())

    def redrawn(self, random: np.random.Generator) -> "Eyes":
        """New series of the same eyes, exactly labelled: visits dropped, points shuffled, time reversed."""
        kept = (random.random(self.years.shape) > 0.15) & ~np.isnan(self.years)
        kept[kept.sum(axis=1) < 3] = True
        eyes = self.visits(kept, backwards=random.random(len(kept)) < 0.5)
        seeing = np.flatnonzero(~np.isnan(self.td).all(axis=(0, 1)))
        order = np.tile(np.arange(54), (len(kept), 1))
        order[:, seeing] = random.permuted(order[:, seeing], axis=1)
        return eyes._replace(td=np.take_along_axis(eyes.td, order[:, None], axis=2)).eligible()


def gather(patients: Sequence[Patient]) -> Eyes:
    found = [eye for eye in followed(patients, tests=3) if eye.series.pattern is Pattern.P24_2]
    require(len(found), "eyes with three 24-2 fields and their points")
    years = np.full((len(found), max(len(eye.years) for eye in found)), np.nan)
    td, md = np.full((*years.shape, 54), np.nan), years.copy()
    for row, eye in enumerate(found):
        own = row, slice(len(eye.years))
        years[own], td[own] = eye.years, eye.series.indices.td - UWHVF_NORM_GAP_DB
        md[own] = np.nanmean(td[own], axis=1)
    ages, male = [eye.age for eye in found], [eye.history.sex is Sex.MALE for eye in found]
    names = np.array([eye.patient for eye in found])
    return Eyes(names, years, td, md, np.array(ages), np.array(male)).eligible()
