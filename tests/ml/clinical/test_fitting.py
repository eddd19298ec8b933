"""The shipped parameters against the public data that they were fitted from."""

import json
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from ml.clinical.events import shipped_limits
from ml.clinical.fitting import Sample, fit_change_limits, fit_norms
from ml.clinical.grids import Pattern
from ml.clinical.indices import indices
from ml.clinical.norms import LEVELS

DATA = Path(__file__).parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data sets are not at hand")


def healthy(pattern):
    return Sample.read(DATA / f"healthy_{pattern}.csv", pattern)


def test_the_shipped_norms_are_what_the_healthy_sets_give():
    shipped = json.loads(files("ml.clinical").joinpath("norms.json").read_bytes())
    for part, values in fit_norms(healthy(Pattern.P24_2), healthy(Pattern.P10_2)).items():
        for name, value in values.items():
            np.testing.assert_allclose(shipped[part][name], value, atol=2e-3)


def test_the_shipped_change_limits_are_what_the_retests_give():
    fitted = fit_change_limits(Sample.read(DATA / "retest_24-2.csv", Pattern.P24_2))
    np.testing.assert_allclose(shipped_limits(), fitted, atol=0.02)


@pytest.mark.parametrize("pattern", [Pattern.P24_2, Pattern.P10_2])
def test_healthy_points_fall_below_each_limit_at_its_stated_rate(pattern):
    sample = healthy(pattern)
    found = indices(pattern, sample.sensitivity, sample.ages)
    seeing = ~np.isnan(found.td[0])
    for levels in found.td_level, found.pd_level:
        shares = [sample.weights @ (levels[:, seeing] > level).mean(axis=1) for level in range(4)]
        assert shares == pytest.approx(LEVELS, rel=0.1)
