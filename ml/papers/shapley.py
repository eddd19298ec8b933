"""Shapley values by sampling orders of the inputs (Strumbelj and Kononenko 2014)."""

from collections.abc import Callable

import torch
from torch import Tensor


@torch.no_grad()
def shapley_values(
    model: Callable[[Tensor], Tensor], cases: Tensor, background: Tensor, orders: int
) -> Tensor:
    """(cases, inputs, outputs): each input's share of the difference from the background's mean output."""
    count, inputs = cases.shape
    shares = []
    for _ in range(orders):
        turn = torch.rand(count, inputs).argsort(dim=1)  # when each input takes the case's own value
        start = background[torch.randint(len(background), (count,))]
        walk = torch.where(turn[:, None] < torch.arange(inputs + 1)[:, None], cases[:, None], start[:, None])
        steps = model(walk.flatten(0, 1)).view(count, inputs + 1, -1).diff(dim=1)
        shares.append(steps.take_along_dim(turn[..., None], dim=1))
    return torch.stack(shares).mean(dim=0)
