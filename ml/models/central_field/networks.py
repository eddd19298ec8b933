"""The network that predicts a 10-2."""

from typing import NamedTuple

import torch
from torch import Tensor

from ml.models.field_features import CENTRAL_EYE_FEATURES, CENTRAL_FEATURES
from ml.models.inputs import interval
from ml.models.networks import PlaceNetwork, Widened, summariser
from ml.models.places import CENTRE


class CentralInputs(NamedTuple):
    places: Tensor  # (eyes, 68, CENTRAL_FEATURES)
    whole: Tensor
    guess: Tensor  # (eyes, 68) sensitivity


class CentralNet(Widened):
    def __init__(self) -> None:
        super().__init__()
        width = 40
        self.network = PlaceNetwork(len(CENTRE), CENTRAL_FEATURES, CENTRAL_EYE_FEATURES, width, 3)
        self.defect = summariser(width + CENTRAL_EYE_FEATURES, 1)

    def forward(self, inputs: CentralInputs) -> tuple[Tensor, Tensor]:
        """(eyes, 68, 3) what a 10-2 would read today, and the log odds of a central defect in it."""
        out, state = self.network(inputs.places, inputs.whole)
        points = interval(inputs.guess + 3 * out[..., 0], out[..., 1], out[..., 2], 5 * self.widening)
        return points, self.defect(torch.cat([state.mean(1), inputs.whole], 1))[:, 0]
