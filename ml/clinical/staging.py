"""The Hodapp-Parrish-Anderson stage of a 24-2 field."""

from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ml.clinical.grids import GRIDS, Pattern
from ml.clinical.indices import Indices
from ml.clinical.surface import Floats


class Stage(StrEnum):
    EARLY = "none or early"  # the scale grades loss; it does not say whether there is any
    MODERATE = "moderate"
    SEVERE = "severe"


STAGES = tuple(Stage)
MODERATE_MD, SEVERE_MD = -6.0, -12.0
# Shares of the points; the scale was written for the 74 of a 30-2.
_SHARES_UNDER_5_PCT = (0.25, 0.5)
_SHARES_UNDER_1_PCT = (10 / 74, 20 / 74)
_CENTRE = [[GRIDS[Pattern.P24_2].index((x, y)) for x in (-3, 3)] for y in (3, -3)]  # by hemifield


def stage_by_md(md: ArrayLike) -> NDArray[np.intp]:
    """Indices into STAGES, from MD alone."""
    return np.less(md, MODERATE_MD).astype(np.intp) + np.less(md, SEVERE_MD)


def stage(fields: Indices, sensitivity: Floats) -> NDArray[np.intp]:
    """Indices into STAGES: the worst that MD, the count of depressed points or the centre gives."""
    measured = np.maximum((~np.isnan(fields.pd)).sum(axis=-1), 1)
    under_5 = np.searchsorted(_SHARES_UNDER_5_PCT, (fields.pd_level >= 1).sum(axis=-1) / measured, "right")
    under_1 = np.searchsorted(_SHARES_UNDER_1_PCT, (fields.pd_level >= 3).sum(axis=-1) / measured, "right")
    centre = sensitivity[..., _CENTRE]
    central = np.where((centre < 0.5).any(axis=(-2, -1)), 2, (centre < 15).any(axis=-1).sum(axis=-1))
    worst: NDArray[np.intp] = np.max([stage_by_md(fields.md), under_5, under_1, central], axis=0)
    return worst
