"""The committee that gives the odds of rapid worsening."""

import numpy as np
import torch
from torch import Tensor, nn

from ml.models.features import EYE_FEATURES, GROUPS
from ml.models.networks import Committee

MEMBERS = 10


class RapidNet(nn.Module):
    """The log odds that MD's slope is under -1 dB a year."""

    calibration: Tensor  # the weights of `terms`
    usual_eye: Tensor
    swaps: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Two outputs: the slope over the whole series, and over the tests still to come.
        self.committee = Committee(MEMBERS, EYE_FEATURES, 16, 2)
        # Until it is fitted: a vote adds up one and a half log odds.
        self.register_buffer("calibration", torch.tensor([2 / 3, 0.0, 0.0]))
        self.register_buffer("usual_eye", torch.zeros(EYE_FEATURES))
        group = np.repeat(np.arange(len(GROUPS)), list(GROUPS.values()))
        self.register_buffer("swaps", torch.tensor(group == np.c_[[-1, *range(1, len(GROUPS))]]), False)

    def votes(self, eye: Tensor) -> Tensor:
        """(members, eyes), before calibration. The second output tempers what is only noise in the inputs."""
        out: Tensor = self.committee(eye)
        return out[..., 0] + 0.5 * out[..., 1]

    @staticmethod
    def terms(vote: Tensor, eye: Tensor) -> Tensor:
        """(..., 3) for calibration. A vote on a short series deserves less trust than on a long one."""
        short = (3 * eye[:, 0]).clamp(max=1) ** 2  # the first feature is one over the number of tests
        return torch.stack([vote, vote * short, torch.ones_like(vote)], -1)

    def explained(self, eye: Tensor) -> tuple[Tensor, Tensor]:
        """The log odds, and how much of them goes when each group of features takes a usual eye's values."""
        variants = torch.where(self.swaps[:, None], self.usual_eye, eye).flatten(0, 1)
        odds = self.votes(variants).mean(0).view(len(GROUPS), -1)
        odds = self.terms(odds, eye) @ self.calibration
        return odds[0], (odds[0] - odds[1:]).T
