"""The shapes of network that Isopter uses."""

import torch
from torch import Tensor, nn


def summariser(features: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, outputs)
    )


class Widened(nn.Module):
    """A model whose intervals are scaled until they cover 90% of eyes that it did not learn from."""

    widening: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("widening", torch.tensor(1.0))


class PlaceNetwork(nn.Module):
    """One small network shared by every place of a field, told where it is and what the eye is like.

    Sharing lets a few thousand fields teach it; a network over whole fields would learn them by heart.
    """

    def __init__(self, places: int, features: int, whole: int, width: int, outputs: int) -> None:
        super().__init__()
        self.place = nn.Parameter(torch.randn(places, width) * 0.05)
        self.local = nn.Linear(features, width, bias=False)
        self.whole = nn.Sequential(nn.Linear(whole, width), nn.ReLU(), nn.Linear(width, width))
        self.mix = nn.Linear(width, width, bias=False)
        self.pooled = nn.Linear(width, width)
        self.head = nn.Linear(width, outputs)

    def forward(self, features: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        """(eyes, places, features) and (eyes, whole) to each place's outputs and its state."""
        # Computed as (width, eyes, places), in which a CPU multiplies such narrow layers twice as fast.
        state = _layer(self.local, features.permute(2, 0, 1)).add_(self.place.T.contiguous()[:, None])
        state = state.add_(self.whole(whole).T[..., None]).relu_()
        state = _layer(self.mix, state).add_(self.pooled(state.mean(2).T).T[..., None]).relu_()
        outputs = _layer(self.head, state).add_(self.head.bias[:, None, None])
        return outputs.permute(1, 2, 0), state.permute(1, 2, 0)


def _layer(linear: nn.Linear, planes: Tensor) -> Tensor:
    """Its weights alone, over the first axis."""
    out: Tensor = torch.tensordot(linear.weight, planes, 1)
    return out


class Committee(nn.Module):
    """Several two-layer networks, each with a linear bypass, run as one. One alone would overfit."""

    def __init__(self, members: int, features: int, width: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(members, features, width) / features**0.5)
        self.hidden_bias = nn.Parameter(torch.zeros(members, 1, width))
        self.out = nn.Parameter(torch.randn(members, width, outputs) * 0.02)
        self.bypass = nn.Parameter(torch.zeros(members, features, outputs))
        self.out_bias = nn.Parameter(torch.zeros(members, 1, outputs))

    def forward(self, features: Tensor) -> Tensor:
        """(eyes, features) or (members, eyes, features) to (members, eyes, outputs)."""
        hidden = nn.functional.silu(features @ self.hidden + self.hidden_bias)
        return hidden @ self.out + features @ self.bypass + self.out_bias

    def size(self) -> Tensor:
        """A member's squared weights, for a penalty."""
        squares = self.bypass.square().sum() + self.out.square().sum() + 0.1 * self.hidden.square().sum()
        return squares / len(self.out)
