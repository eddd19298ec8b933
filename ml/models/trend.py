"""The true rate of MD: a hierarchical Bayesian line, solved exactly on a grid of rates.

MD = level + rate x time + noise. The level has a flat prior. The noise's variance is the eye's own, with an
inverse-gamma prior, so the likelihood of a rate is a Student t. A small network gives both priors from the
eye's damage and age. No true rate is ever observed: it is fitted by the marginal likelihood of real series.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ml.models.encode import CONTEXT
from ml.models.networks import Widened
from ml.models.series import Line, Series, sent

QUANTILES = (0.5, 0.05, 0.95)  # the order of every interval: estimate, low, high
Z_90 = 1.6449
RECENT_YEARS = 2.0
# A change of rate at the start of the recent years: its prior chance, mean and SD in dB a year.
BEND_CHANCE, BEND_MEAN, BEND_SD = 0.15, -0.5, 1.5
# Tests days apart share their fluctuation, so a very long series counts as this many.
MAX_EFFECTIVE_TESTS = 40
# The mean RNFL thins with age, and with MD by less the nearer it is to its floor. Its slope also strays
# from both. No real series of scans was at hand, so these come from the literature and the LEI simulation.
RNFL_AGEING_UM, RNFL_PER_DB, RNFL_STRAY_UM, RNFL_NOISE_UM = -0.3, 0.07, 0.8, 2.0
# The usual value and spread of each of CONTEXT, and of the RNFL above its floor.
_CONTEXT_SCALES = ((16.0, 5.0), (540.0, 35.0), (0.1, 0.2), (0.7, 0.15), (70.0, 10.0), (28.0, 15.0))
_COMPONENTS = 4


class TrendInputs(NamedTuple):
    """What the model needs of each eye. None of it depends on a weight."""

    md: Line
    covariates: Tensor  # (eyes, 6)
    context: Tensor  # (eyes, CONTEXT + 1) standardised; 0 if unknown
    rnfl: Line  # of the thickness above its floor
    bend: Tensor  # (eyes, 5): see `_bend`


class Posterior(NamedTuple):
    rate: Tensor  # (eyes, 3) QUANTILES
    below: Tensor  # (eyes, edges) the chance that the rate is under each of Trend.edges, before widening
    mean: Tensor
    sd: Tensor
    rapid: Tensor  # log odds of a true rate under RAPID_DB_PER_YEAR, from the fields alone
    scan_shift: Tensor  # what the RNFL's slope adds to those log odds
    context_shift: Tensor  # what IOP and the other clinical values add
    noise: Tensor  # SD of one test's MD
    level: Tensor  # (eyes, 3) true MD at the last test
    recent: Tensor  # (eyes, 3)
    acceleration: Tensor  # the chance that the rate has steepened by 0.5 dB a year or more


def _bend(series: Series, md: Tensor, line: Line) -> Tensor:
    """Least squares for a change of rate RECENT_YEARS ago, or earlier if two tests do not follow that."""
    knee = series.back(series.years, 2).clamp(max=-RECENT_YEARS)
    since = (series.years - knee[series.eye]).clamp(min=0)
    # The hinge is the regressor for a change of rate: zero before the knee, then the years since it.
    hinge = series.line(since).column(0)
    # The part of the hinge that a straight line cannot mimic.
    cross = series.total((since - hinge.mean[series.eye, None]) * md)[:, 0] - hinge.slope() * line.moment
    at_last = -knee[:, 0] - hinge.mean + hinge.slope() * hinge.mean_years
    testable = series.total((since == 0).to(md.dtype))[:, 0] >= 3
    return torch.stack(
        [hinge.residual_squares(), cross, 1 - hinge.slope(), at_last, testable.to(md.dtype)], 1
    )


def evidence(
    series: Series, md: Tensor, psd: Line, age: Tensor, context: Tensor, rnfl: Line, level_shift: Tensor
) -> TrendInputs:
    """`level_shift` moves a device's MD onto our norms, for judging damage only."""
    line = series.line(md).column(0)
    # Without a field, damage is judged from the scan, and without that it is the usual.
    from_scan = torch.where(rnfl.tests > 0, (rnfl.mean / 3 - 12).clamp(-20, -1), -3.0)
    level = torch.where(line.tests > 0, line.mean + level_shift, from_scan).clamp(-32, 4)
    has_psd, has_age = (psd.tests > 0).to(md.dtype), (~age.isnan()).to(md.dtype)
    mid_age = (age + line.mean_years).nan_to_num(64).clamp(20, 95)
    covariates = [level / 8 + 0.5, (level / 3).asinh(), psd.mean.clamp(1, 16).log() - 1.3 * has_psd, has_psd]
    covariates += [(mid_age - 64) / 14, has_age]
    usual, spread = sent(_CONTEXT_SCALES, md).T
    context = torch.cat([context, torch.where(rnfl.tests > 0, rnfl.mean, torch.nan)[:, None]], 1)
    standard = ((context - usual) / spread).nan_to_num().clamp(-3, 3)
    return TrendInputs(line, torch.stack(covariates, 1), standard, rnfl, _bend(series, md, line))


def _student(squares: Tensor, tests: Tensor, shape: Tensor, scale: Tensor) -> Tensor:
    """The log likelihood of each column of residual sums of squares, up to a constant for the eye."""
    weight = (MAX_EFFECTIVE_TESTS / tests.clamp(min=1)).clamp(max=1)[:, None]
    freedom = (tests - 1).clamp(min=0)[:, None] * weight
    return -(shape + freedom / 2) * (scale[:, None] + weight * squares.clamp(min=0) / 2).log()


def _moments(mass: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    mean = mass @ values
    return mean, (mass @ values**2 - mean**2).clamp(min=1e-8)


def _normal_interval(mean: Tensor, variance: Tensor) -> Tensor:
    reach = Z_90 * variance.sqrt()
    return torch.stack([mean, mean - reach, mean + reach], 1)


class Trend(Widened):
    edges: Tensor
    bends: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Finest near zero, where most rates lie; one edge is exactly the rapid threshold.
        edges = (torch.arange(-72, 57, dtype=torch.float64) / 16).sinh()
        self.register_buffer("edges", (edges / edges[72 - 32].abs()).float(), persistent=False)
        self.rapid_cells = 72 - 32
        self.register_buffer("bends", torch.cat([torch.zeros(1), torch.linspace(-7.9, 4.1, 61)]), False)
        self.prior = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, _COMPONENTS + 1))
        self.centres = nn.Parameter(torch.tensor([0.0, -0.2, -0.6, -1.0]))
        self.log_widths = nn.Parameter(torch.tensor([-3.0, -2.3, -1.5, -0.5]))
        self.log_shape = nn.Parameter(torch.tensor(0.5))
        # How each clinical value tilts the prior towards loss. One never seen in training stays at zero.
        self.tilt = nn.Parameter(torch.zeros(len(CONTEXT) + 1))

    @property
    def rates(self) -> Tensor:
        return (self.edges[1:] + self.edges[:-1]) / 2

    def priors(self, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log mass of each rate, and the shape and scale of the noise's variance."""
        out = self.prior(covariates)
        widths = self.log_widths.exp()[:, None] + 0.02
        cells = ((self.edges - self.centres[:, None]) / widths).sigmoid().diff()
        # The floor gives a long tail, so that clear data can show a rate that the clinic has never seen.
        mass = out[:, :-1].softmax(1) @ cells + 1e-5
        shape = self.log_shape.exp()
        return mass.log(), shape, shape * out[:, -1].exp()

    def _tilt(self, context: Tensor) -> Tensor:
        return (context @ self.tilt)[:, None] * (-self.rates).clamp(0, 1.5)

    def _likelihood(self, md: Line, shape: Tensor, scale: Tensor) -> Tensor:
        rates = self.rates
        squares = md.squares[:, None] - 2 * md.moment[:, None] * rates + md.spread[:, None] * rates**2
        return _student(squares, md.tests, shape, scale)

    def log_evidence(self, seen: TrendInputs) -> Tensor:
        """What training maximises: the chance of each eye's series, whatever its rate and noise."""
        prior, shape, scale = self.priors(seen.covariates)
        joint = (prior + self._tilt(seen.context)).log_softmax(1) + self._likelihood(seen.md, shape, scale)
        freedom = (seen.md.tests - 1).clamp(0, MAX_EFFECTIVE_TESTS)
        return joint.logsumexp(1) + shape * scale.log() + (shape + freedom / 2).lgamma() - shape.lgamma()

    def _scan_likelihood(self, rnfl: Line) -> Tensor:
        variance = rnfl.residual_sd(RNFL_NOISE_UM, 4) ** 2 / (rnfl.spread + 1e-9) + RNFL_STRAY_UM**2
        expected = RNFL_AGEING_UM + RNFL_PER_DB * rnfl.mean.clamp(0, 45)[:, None] * self.rates
        # A heavy tail, so that a wild scan cannot overrule the fields.
        return -2.5 * ((rnfl.slope()[:, None] - expected) ** 2 / (4 * variance[:, None])).log1p()

    def _rapid_odds(self, mass: Tensor) -> Tensor:
        rapid, rest = mass[:, : self.rapid_cells].sum(1), mass[:, self.rapid_cells :].sum(1)
        return ((rapid + 1e-12) / (rest + 1e-12)).log().clamp(-9, 9)

    def _quantiles(self, mass: Tensor) -> Tensor:
        below = mass.cumsum(1)
        wanted = sent(QUANTILES, mass).expand(len(mass), -1).contiguous()
        cell = torch.searchsorted(below, wanted).clamp(max=mass.shape[1] - 1)
        short = (below.gather(1, cell) - wanted) / mass.gather(1, cell)
        return self.edges[cell + 1] - short * self.edges.diff()[cell]

    def _changes(self, seen: TrendInputs, shape: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
        """The sizes that a change of rate may have, and their posterior mass. The first is no change."""
        information, cross, _, _, testable = seen.bend.T
        sizes = self.bends
        slab = (-0.5 * ((sizes[1:] - BEND_MEAN) / BEND_SD) ** 2).softmax(0)
        prior = torch.cat([slab.new_full((1,), 1 - BEND_CHANCE), BEND_CHANCE * slab]).log()
        squares = seen.md.residual_squares()[:, None] - 2 * cross[:, None] * sizes
        likelihood = _student(squares + information[:, None] * sizes**2, seen.md.tests - 1, shape, scale)
        return sizes, torch.where(testable[:, None] > 0, (prior + likelihood).softmax(1), sizes == 0)

    def forward(self, seen: TrendInputs) -> Posterior:
        md = seen.md
        prior, shape, scale = self.priors(seen.covariates)
        from_fields = prior + self._likelihood(md, shape, scale)
        with_context = from_fields + self._tilt(seen.context)
        masses = [odds.softmax(1) for odds in (from_fields, with_context)]
        masses.append((with_context + self._scan_likelihood(seen.rnfl)).softmax(1))
        rapid, with_context, with_scans = map(self._rapid_odds, masses)
        rate = self._quantiles(masses[-1])
        rate = rate[:, :1] + self.widening * (rate - rate[:, :1])
        mean, variance = _moments(masses[-1], self.rates)

        squares = (md.squares - 2 * md.moment * mean + md.spread * (mean**2 + variance)).clamp(min=0)
        noise = (2 * scale + squares) / (2 * shape + (md.tests - 1).clamp(min=0) - 1).clamp(min=1)
        sizes, mass = self._changes(seen, shape, scale)
        change, change_variance = _moments(mass, sizes)
        _, _, to_recent, to_level, _ = seen.bend.T
        level = md.mean - mean * md.mean_years + change * to_level
        level_variance = noise / md.tests.clamp(1, MAX_EFFECTIVE_TESTS) + variance * md.mean_years**2
        # Each side of the overall interval widens by the doubt about a change.
        doubt = (Z_90 * to_recent) ** 2 * change_variance
        sides = ((rate - rate[:, :1]) ** 2 + doubt[:, None]).sqrt() * sent([0, -1, 1], rate)
        return Posterior(
            rate=rate,
            below=nn.functional.pad(masses[-1].cumsum(1), (1, 0)),
            mean=mean,
            sd=variance.sqrt(),
            rapid=rapid,
            scan_shift=with_scans - with_context,
            context_shift=with_context - rapid,
            noise=noise.sqrt(),
            level=_normal_interval(level, level_variance + change_variance * to_level**2),
            recent=(rate[:, 0] + change * to_recent)[:, None] + sides,
            acceleration=mass @ (sizes < -0.45).to(mass.dtype),
        )
