"""GLAM (Rahman et al., arXiv 2609.29256): a BiLSTM over an eye's fields, fused with five clinical values."""

from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

FAST_DB_A_YEAR = -1.0
BRANCHES = ("structural", "functional", "clinical")
_FAST_WEIGHT, _VFI_WEIGHT = 2.5, 0.8
_USUAL_INPUT = 0.85  # a total deviation of about -5 dB, on the paper's scale of 0 to 1


class Design(StrEnum):
    FULL = "GLAM"
    NO_BILSTM = "Mean pooling for the BiLSTM"
    NO_CLINICAL = "No clinical branch"
    NO_ATTENTION = "Concatenation for attention"
    DATED = "GLAM given the test dates"


class Rates(NamedTuple):
    mean: Tensor  # (eyes, 2): MD and VFI, a year
    log_variance: Tensor
    attention: Tensor  # (eyes, BRANCHES)


def _two_layers(inputs: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(inputs, hidden), nn.LayerNorm(hidden), nn.GELU()),
        *(nn.Linear(hidden, outputs), nn.LayerNorm(outputs), nn.GELU()),
    )


class Glam(nn.Module):
    """The paper's width is 256 and its dropout 0.3; the other sizes keep their ratio to the width."""

    def __init__(self, design: Design, width: int, dropout: float) -> None:
        super().__init__()
        self.design = design
        self.encoder = _two_layers(54 + (design is Design.DATED), width, width)
        if design is not Design.NO_BILSTM:
            self.bilstm = nn.LSTM(width, width, 2, batch_first=True, dropout=dropout, bidirectional=True)
        self.clinical = _two_layers(5, width // 4, width // 2)
        self.structural = width // 4  # always zeros: the paper's data has no imaging either
        sizes = self.structural, width if design is Design.NO_BILSTM else 2 * width, width // 2
        self.projections = nn.ModuleList(nn.Linear(size, 2 * width) for size in sizes)
        self.attention = nn.Sequential(
            nn.Linear(6 * width, width), nn.GELU(), nn.Linear(width, len(BRANCHES))
        )
        fused = 6 * width if design is Design.NO_ATTENTION else 2 * width
        self.head = nn.Sequential(
            nn.Linear(fused, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(dropout), nn.Linear(width, 4)
        )

    def _summarise(self, visits: Tensor, tests: Tensor) -> Tensor:
        if self.design is Design.NO_BILSTM:
            present = torch.arange(visits.shape[1]) < tests[:, None]
            return (visits * present[..., None]).sum(dim=1) / tests[:, None]
        packed = nn.utils.rnn.pack_padded_sequence(visits, tests, batch_first=True, enforce_sorted=False)
        _, (final, _) = self.bilstm(packed)
        return torch.cat([final[-2], final[-1]], dim=1)

    def forward(self, fields: Tensor, dates: Tensor, tests: Tensor, clinical: Tensor) -> Rates:
        """fields (eyes, visits, 54) and dates (eyes, visits) are padded past each eye's count of tests."""
        # Only a shift of the first layer's bias, but without it a thousand eyes can fail to train at all.
        fields = fields - _USUAL_INPUT
        if self.design is Design.DATED:
            fields = torch.cat([fields, dates[..., None]], dim=-1)
        branches = (
            fields.new_zeros(len(fields), self.structural),
            self._summarise(self.encoder(fields), tests),
            self.clinical(clinical) * (self.design is not Design.NO_CLINICAL),
        )
        parts = [project(part) for project, part in zip(self.projections, branches, strict=True)]
        projected = torch.stack(parts, dim=1)
        attention = self.attention(projected.flatten(1)).softmax(dim=1)  # (eyes, 3)
        if self.design is Design.NO_ATTENTION:
            fused = projected.flatten(1)
        else:
            fused = (attention[..., None] * projected).sum(dim=1)
        mean, log_variance = self.head(fused).chunk(2, dim=1)
        return Rates(mean, log_variance, attention)

    def loss(self, fields: Tensor, dates: Tensor, tests: Tensor, clinical: Tensor, rates: Tensor) -> Tensor:
        mean, log_variance, _ = self(fields, dates, tests, clinical)
        md, vfi = functional.huber_loss(mean, rates, reduction="none").T
        weight = torch.where(rates[:, 0] < FAST_DB_A_YEAR, _FAST_WEIGHT, 1.0)
        # The paper gives this term no weight. Ours is small, and trains the variances alone.
        likelihood = functional.gaussian_nll_loss(mean.detach(), rates, log_variance.exp())
        loss: Tensor = (weight * md + _VFI_WEIGHT * vfi).mean() + 0.01 * likelihood
        return loss
