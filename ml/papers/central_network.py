"""Shi et al. 2024 (TVST 13(8):11): the 10-2 from a 24-2, by an MLP and a feature transformer."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ml.papers.learning import transformer

POINTS, CENTRAL_POINTS = 52, 68
FEATURES = (
    *("MD", "PSD", "MD probability", "Foveal sensitivity", "Foveal probability"),
    *("Duration", "Days between the tests", "Age", "Left eye"),
)
_HIDDEN, _TOKEN, _LAYERS = 128, 16, 2
_SCALE_DB = 10


class CentralNetwork(nn.Module):
    def __init__(self, with_features: bool) -> None:
        super().__init__()
        self.with_features = with_features
        self.points = nn.Sequential(
            nn.Linear(POINTS, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _HIDDEN), nn.GELU()
        )
        if with_features:
            # A feature's token is its own vector plus its value times another. For laterality, which takes
            # two values, that is a table of two embeddings.
            self.tokens = nn.Parameter(torch.randn(2, len(FEATURES), _TOKEN))
            self.layers = transformer(_TOKEN, _LAYERS, dropout=0.0)
        joined = _HIDDEN + with_features * len(FEATURES) * _TOKEN
        self.head = nn.Sequential(nn.Linear(joined, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, CENTRAL_POINTS))

    def forward(self, inputs: Tensor) -> Tensor:
        """(fields, 68) total deviation, from 52 total deviations followed by the standardised FEATURES."""
        hidden = self.points(inputs[:, :POINTS] / _SCALE_DB)
        if self.with_features:
            tokens = self.tokens[0] + inputs[:, POINTS:, None] * self.tokens[1]  # (fields, 9, token)
            hidden = torch.cat([hidden, self.layers(tokens).flatten(1)], dim=1)
        td: Tensor = self.head(hidden) * _SCALE_DB
        return td

    def loss(self, inputs: Tensor, td: Tensor) -> Tensor:
        return functional.huber_loss(self(inputs), td)
