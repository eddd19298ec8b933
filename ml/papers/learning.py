"""The training loop that the three papers share: AdamW on a cosine schedule, keeping the best epoch."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from ml.clinical.surface import Floats

Batch = Sequence[Tensor]


class Schedule(NamedTuple):
    epochs: int
    learning_rate: float
    weight_decay: float = 1e-4
    patience: int = 12  # epochs without a better validation loss
    warm_up: int = 1  # epochs
    batch: int = 64

    def rate_factor(self, epoch: int) -> float:
        return min(1, (epoch + 1) / self.warm_up) * (1 + math.cos(math.pi * epoch / self.epochs)) / 2

    def scaled(self, effort: float) -> "Schedule":
        return self._replace(epochs=math.ceil(self.epochs * effort))


def tensor(values: ArrayLike) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)


def rows(batch: Batch, chosen: ArrayLike | Tensor) -> list[Tensor]:
    return [part[torch.as_tensor(chosen)] for part in batch]


def transformer(width: int, layers: int, dropout: float) -> nn.Module:
    """Pre-norm self-attention layers over (batch, tokens, width)."""
    layer = nn.TransformerEncoderLayer(
        width, 4, 2 * width, dropout, "gelu", batch_first=True, norm_first=True
    )
    return nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)


def fit(
    network: nn.Module,
    loss: Callable[..., Tensor],
    training: Callable[[], Batch],
    validation: Batch,
    schedule: Schedule,
) -> None:
    """`training` gives an epoch's examples; `loss` takes a batch's parts. Ends in eval mode."""
    optimiser = torch.optim.AdamW(
        network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
    )
    annealing = torch.optim.lr_scheduler.LambdaLR(optimiser, schedule.rate_factor)
    best_loss, best_epoch, best_weights = math.inf, 0, network.state_dict()
    for epoch in range(schedule.epochs):
        network.train()
        examples = training()
        for chosen in torch.split(torch.randperm(len(examples[0])), schedule.batch):
            optimiser.zero_grad()
            torch.autograd.backward(loss(*rows(examples, chosen)))
            nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
            optimiser.step()
        annealing.step()
        network.eval()
        with torch.no_grad():
            validation_loss = loss(*validation).item()
        if validation_loss < best_loss:
            best_loss, best_epoch, best_weights = validation_loss, epoch, copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= schedule.patience:
            break
    network.load_state_dict(best_weights)


def standardised(values: Floats, fitted_on: NDArray[np.bool_]) -> Floats:
    """Each column in SDs from its mean in the training rows. A value that is missing becomes that mean."""
    known = np.ma.masked_invalid(values[fitted_on])
    spread = known.std(axis=0).filled(0)
    scores: Floats = np.nan_to_num(
        (values - known.mean(axis=0).filled(0)) / np.where(spread > 1e-9, spread, np.nan)
    )
    return scores
