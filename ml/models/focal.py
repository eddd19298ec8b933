"""New loss at a few neighbouring points, which hardly moves MD."""

from functools import cache
from typing import NamedTuple

import numpy as np

from ml.clinical.surface import Floats
from ml.models.places import CENTRE, WIDE, Indexes, central_normal, distances, wide_normal
from ml.models.windows import Windows, median

# The retest SD of a point by its sensitivity, in the weekly retests of Artes et al.
_AT_DB, _SD_DB = (2.5, 7.5, 12.5, 17.5, 22.5, 27.5, 32.5), (6.9, 6.9, 6.1, 4.8, 2.8, 1.8, 1.6)
# A cluster's score adds up its points' falls, in SDs beyond the first. These limits leave about one in a
# hundred real stable eyes flagged.
ONCE, CONFIRMED, SUSPECT = 12.0, 8.0, 8.0
_BASELINE_SLACK_DB = 3.0
_MOST_SDS = 7.0  # from one point, so that only a point beside fixation can make a cluster by itself


class Focal(NamedTuple):
    """One row an eye."""

    once: Floats  # the worst cluster's score in the newest field, against the lowest of the five before it
    twice: Floats  # the score that both of the newest two fields reach, against the baseline
    place: Floats  # (eyes, 2) the deepest point of the cluster that counts, in degrees
    depth: Floats  # its fall in dB


@cache
def _grid(central: bool) -> tuple[Floats, Floats, Floats, Floats]:
    """The places, their normal sensitivity, their weights, and which are neighbours."""
    places, age = CENTRE if central else WIDE, np.array(60.0)
    out = np.hypot(*places.T)
    if central:
        return places, central_normal(age), np.full(len(out), 0.8), (distances(places, places) < 3) * 1.0
    # Loss beside fixation matters most. The edge is the noisiest, from lids and lens rims.
    weights = np.array(np.interp(out, (5, 10, 17, 21), (1.9, 1.2, 0.8, 0.4)))
    weights[(places[:, 0] < -15) & (np.abs(places[:, 1]) <= 9)] = (
        0.8  # a nasal step, as glaucoma often begins
    )
    return places, wide_normal(age), weights, (distances(places, places) < 9) * 1.0


def read(eye: Indexes, td: Floats, eyes: int, *, central: bool) -> Focal:
    """`td` is (fields, places), with NaN where a point was not measured."""
    places, normal, weights, near = _grid(central)
    windows = Windows(eye, eyes)
    newest, previous, baseline = windows.one(td, 0), windows.one(td, 1), windows.baseline(td)
    before = windows.back(td, 1, 5)
    usual = median(before)

    def general(level: Floats, field: Floats) -> Floats:
        """What the whole field lost, as on a bad day or with cataract. It is not focal."""
        return np.nan_to_num(median(np.where(level + normal > 15, level - field, np.nan)))[:, None].clip(0)

    def clusters(level: Floats, fall: Floats) -> tuple[Floats, Floats]:
        sds = np.nan_to_num(fall / np.interp(level + normal, _AT_DB, _SD_DB))
        own = (sds - 1).clip(0, _MOST_SDS) * weights
        sums = own @ near
        return sums.max(axis=1), own * near[sums.argmax(axis=1)]

    once, members = clusters(usual, np.fmin.reduce(before, axis=1) - newest - general(usual, newest))
    # A point that was ever as low in the baseline's own fields is noisy, and shows no change.
    lowest = np.fmin.reduce(windows.first(td), axis=1)
    level = np.minimum(baseline, lowest + _BASELINE_SLACK_DB)
    # The newest field is taken whole, so that a worse one can never undo the confirmation.
    twice, confirming = clusters(
        baseline, np.minimum(level - previous - general(baseline, previous), level - newest)
    )
    # A scotoma that came, went and has come back is new too.
    back, returned = clusters(
        baseline, level - np.maximum(newest + general(baseline, newest), windows.one(td, 2))
    )
    once, members = np.maximum(once, back), np.where((back > once)[:, None], returned, members)
    again = (twice >= CONFIRMED)[:, None]
    falls = np.nan_to_num(np.where(again, baseline, np.fmax(usual, baseline)) - newest)
    deepest = (np.where(again, confirming, members) + falls * 1e-3).argmax(axis=1)
    return Focal(once, twice, places[deepest], falls[np.arange(eyes), deepest])
