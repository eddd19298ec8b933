"""Herbert et al. 2023 (PMC10509314): a vision transformer on 12x12 images of the fields and the RNFL."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ml.papers.learning import transformer

SIDE = 12
_PATCH, _WIDTH, _LAYERS, _FEATURES = 3, 32, 2, 64
_MOST_TURN, _MOST_CROP = math.radians(15), 0.15


def _jittered(images: Tensor) -> Tensor:
    """Turned and cropped at random, since nerve fibres lie differently in each eye."""
    turn, crop = (2 * torch.rand(len(images)) - 1) * _MOST_TURN, torch.rand(len(images)) * _MOST_CROP
    cos, sin = (1 - crop) * turn.cos(), (1 - crop) * turn.sin()
    across, down = (2 * torch.rand(2, len(images)) - 1) * crop
    affine = torch.stack([cos, -sin, across, sin, cos, down], dim=1).view(-1, 2, 3)
    grid = functional.affine_grid(affine, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class VisionTransformer(nn.Module):
    def __init__(self, fields: int, scans: int, values: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(fields + scans, _WIDTH, _PATCH, stride=_PATCH)
        self.summary = nn.Parameter(torch.zeros(1, 1, _WIDTH))
        self.positions = nn.Parameter(0.1 * torch.randn(1, 1 + (SIDE // _PATCH) ** 2, _WIDTH))
        self.layers = transformer(_WIDTH, _LAYERS, dropout=0.0)
        self.features = nn.Sequential(nn.Linear(_WIDTH, _FEATURES), nn.Dropout(0.2))
        self.classifier = nn.Linear(_FEATURES + values, 1)
        # A classifier that starts at the base rate has no random weights to unlearn from a few rapid eyes.
        nn.init.zeros_(self.classifier.weight)
        nn.init.constant_(self.classifier.bias, -2.5)

    def forward(self, fields: Tensor, scans: Tensor, values: Tensor) -> Tensor:
        """Log odds of rapid worsening. fields and scans are (eyes, channels, 12, 12); scans may have none."""
        if self.training and scans.shape[1]:
            scans = _jittered(scans)
        images = torch.cat([fields, scans], dim=1)
        tokens = self.patches(images).flatten(2).transpose(1, 2)  # (eyes, 16, width)
        tokens = torch.cat([self.summary.expand(len(tokens), -1, -1), tokens], dim=1) + self.positions
        features = self.features(self.layers(tokens)[:, 0])
        odds: Tensor = self.classifier(torch.cat([features, values], dim=1))[:, 0]
        return odds

    def loss(self, fields: Tensor, scans: Tensor, values: Tensor, rapid: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(self(fields, scans, values), rapid)
