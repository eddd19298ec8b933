"""The optimiser's loop, the losses, and tables of tensors to draw batches from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from ml.models.trend import QUANTILES

Table = TypeVar("Table", bound=tuple[Any, ...])  # a NamedTuple of tensors with one row a case


@dataclass
class Trainer:
    effort: float = 1.0  # scales every number of steps
    pace: float = 1.0  # scales every learning rate
    progress: Progress = field(default_factory=lambda: Progress(disable=True))

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        task = self.progress.add_task(name, total=None)
        yield
        self.progress.update(task, total=1, completed=1)

    def run(
        self,
        name: str,
        weights: Iterable[nn.Parameter],
        loss: Callable[[], Tensor],
        steps: int,
        rate: float,
        decay: float = 0.0,
    ) -> None:
        steps, weights = max(round(steps * self.effort), 10), list(weights)
        optimiser = torch.optim.AdamW(weights, rate * self.pace, (0.9, 0.98), weight_decay=decay, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min((step + 1) / 30, 1 - step / steps)
        )
        for _ in self.progress.track(range(steps), description=name):
            optimiser.zero_grad()
            torch.autograd.backward(loss())
            optimiser.step()
            schedule.step()


def rows(table: Table, index: Tensor) -> Table:
    """Large tables are kept in half precision, and read in single."""
    parts = (part[index] for part in table)
    return type(table)(*(part.float() if part.is_floating_point() else part for part in parts))


def stack(tables: Sequence[Table]) -> Table:
    return type(tables[0])(*map(torch.cat, zip(*tables, strict=True)))


def sampler(weights: Tensor) -> Callable[..., Tensor]:
    """Draws row numbers in any shape, each in proportion to its weight."""
    below = weights.double().cumsum(0)

    def draw(*shape: int) -> Tensor:
        uniform = torch.rand(shape, dtype=below.dtype, device=below.device)
        return torch.searchsorted(below, uniform * below[-1])

    return draw


def pinball(interval: Tensor, truth: Tensor, *, floored: bool = False) -> Tensor:
    """The mean quantile loss over the truths that are not NaN. If `floored`, all under 0 dB reads as 0."""
    known = ~truth.isnan()
    truth = truth.nan_to_num()[..., None]
    short = truth - interval
    loss = short * (interval.new_tensor(QUANTILES) - (short < 0).to(short))
    counts = known[..., None] & ((truth > 0) | (interval > 0)) if floored else known[..., None]
    return (loss * counts).sum() / known.sum().clamp(min=1)


def log_loss(odds: Tensor, truth: Tensor) -> Tensor:
    """The mean over the truths that are not NaN."""
    known = (~truth.isnan()).to(odds)
    total = binary_cross_entropy_with_logits(odds, truth.nan_to_num(), known, reduction="sum")
    return total / known.sum().clamp(min=1)
