"""What the networks of every model share. An interval's last axis is estimate, low, high."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus


class Inputs(NamedTuple):
    """One row an eye."""

    eye: Tensor  # (eyes, EYE_FEATURES)
    change: Tensor  # (eyes, CHANGE_FEATURES)
    points: Tensor  # (eyes, 52, POINT_FEATURES)
    sensitivity: Tensor  # (eyes, 52) the newest tests counting most
    lag_years: Tensor
    # From the Bayesian trend.
    level: Tensor
    rate: Tensor  # of late
    overall_rate: Tensor
    rate_sd: Tensor
    noise: Tensor


def interval(centre: Tensor, below: Tensor, above: Tensor, unit: Tensor | float) -> Tensor:
    return torch.stack([centre, centre - unit * softplus(below), centre + unit * softplus(above)], -1)
