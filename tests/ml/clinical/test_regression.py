import itertools

import numpy as np
import pytest
from scipy import stats

from ml.clinical.regression import fit_lines, poplr

YEARS = np.array([0, 0.4, 1.1, 2.0, 2.3, 3.9])


def test_lines_match_scipy_on_the_tests_that_measured_each_point():
    values = np.random.default_rng(1).normal(size=(6, 4)) - YEARS[:, None]
    values[0, 1] = values[[2, 5], 2] = np.nan
    lines = fit_lines(YEARS, values)
    for point, column in enumerate(values.T):
        seen = ~np.isnan(column)
        fit = stats.linregress(YEARS[seen], column[seen], alternative="less")
        ours = [part[point] for part in (lines.slope, lines.intercept, lines.p, lines.margin(0.9))]
        margin = stats.t.ppf(0.95, seen.sum() - 2) * fit.stderr
        assert ours == pytest.approx([fit.slope, fit.intercept, fit.pvalue, margin])


def test_a_constant_is_no_evidence_of_change():
    assert fit_lines(YEARS, np.full(6, -3.3)).p == pytest.approx(0.5, abs=1e-3)


def test_poplr_matches_refitting_every_order():
    years, values = YEARS[:5], np.random.default_rng(2).normal(size=(5, 8))
    values -= 0.2 * years[:, None]
    evidence = np.array(
        [-np.log(fit_lines(years, values[list(order)]).p).sum() for order in itertools.permutations(range(5))]
    )
    assert poplr(years, values) == pytest.approx(np.mean(evidence >= evidence[0]))


@pytest.mark.parametrize(("tests", "smallest"), [(3, 1 / 6), (5, 1 / 120), (30, 1 / 5040)])
def test_poplr_never_claims_more_than_the_orders_allow(tests, smallest):
    years = np.arange(tests, dtype=float)
    assert poplr(years, -np.outer(years, np.ones(52))) == pytest.approx(smallest)


def test_poplr_holds_its_false_alarm_rate_under_noise_shared_by_a_visit():
    random = np.random.default_rng(3)
    p = [poplr(YEARS, random.normal(size=(6, 52)) + random.normal(size=(6, 1))) for _ in range(1000)]
    assert 0.03 < np.mean(np.array(p) <= 0.05) < 0.07
