"""Small layers that torch lacks."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["AdaptiveConcatPool2d", "DropBlock2d", "Flatten", "GeneralRelu", "conv_block"]


class Flatten(nn.Flatten):
    """Make each sample one vector, in any memory format."""


class GeneralRelu(nn.Module):
    """A ReLU with slope `leak` below zero, then lowered by `sub`, then capped at `maxv`.

    Lowering lets the outputs have a mean of zero, which a plain ReLU's cannot.
    """

    def __init__(self, leak: float | None = None, sub: float | None = None, maxv: float | None = None) -> None:
        super().__init__()
        self.leak, self.sub, self.maxv = leak, sub, maxv

    def forward(self, x: Tensor) -> Tensor:
        # Unlike relu, leaky_relu does not need its output for backward, so the shift can be made in place.
        y = F.relu(x) if self.leak is None else F.leaky_relu(x, self.leak)
        if self.sub is not None:
            y = y - self.sub if self.leak is None else y.sub_(self.sub)
        return y if self.maxv is None else y.clamp_max(self.maxv)

    def extra_repr(self) -> str:
        return f"leak={self.leak}, sub={self.sub}, maxv={self.maxv}"


class AdaptiveConcatPool2d(nn.Module):
    """Average pooling and max pooling to `size`, joined in that order: twice the channels."""

    def __init__(self, size: int | tuple[int, int] = 1) -> None:
        super().__init__()
        self.average, self.max = nn.AdaptiveAvgPool2d(size), nn.AdaptiveMaxPool2d(size)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.average(x), self.max(x)], dim=-3)


class DropBlock2d(nn.Module):
    """Dropout of whole squares of a feature map (Ghiasi et al. 2018), in training mode only.

    Squares of side `block_size`, cut down to fit the map, are drawn for each sample and channel. They cover about
    `drop_prob` of it, less where they overlap. What remains is scaled up by the share of the batch that was kept.
    """

    def __init__(self, drop_prob: float, block_size: int) -> None:
        super().__init__()
        if not 0 <= drop_prob <= 1:
            raise ValueError(f"DropBlock2d got drop_prob={drop_prob}. Give a probability, from 0 to 1.")
        if not isinstance(block_size, int) or block_size < 1:
            raise ValueError(f"DropBlock2d got block_size={block_size}. Give a whole number of pixels, at least 1.")
        self.drop_prob, self.block_size = drop_prob, block_size

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim not in (3, 4):
            raise ValueError(f"DropBlock2d got shape {tuple(x.shape)}. Give it ([batch,] channels, height, width).")
        if not self.training or not self.drop_prob:
            return x
        *others, height, width = x.shape
        tall, wide = min(self.block_size, height), min(self.block_size, width)
        rows, columns = height - tall + 1, width - wide + 1  # where a block's corner can lie
        chance = self.drop_prob * height * width / (tall * wide * rows * columns)
        # In float32 whatever the input: half types can neither hold small chances nor count a large mask.
        corners = torch.rand(*others, rows, columns, device=x.device, dtype=torch.float32).lt_(chance)
        keep = 1 - F.max_pool2d(F.pad(corners, (wide - 1, wide - 1, tall - 1, tall - 1)), (tall, wide), stride=1)
        return x * keep.mul_(keep.numel() / keep.sum().clamp_min(1)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"drop_prob={self.drop_prob}, block_size={self.block_size}"


def conv_block(ni: int, nf: int, ks: int = 2) -> nn.Sequential:
    """An unpadded convolution from `ni` to `nf` channels, BatchNorm, ReLU and a 2 x 2 max pool."""
    return nn.Sequential(nn.Conv2d(ni, nf, ks), nn.BatchNorm2d(nf), nn.ReLU(), nn.MaxPool2d(2))
