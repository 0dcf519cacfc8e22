"""Reductions of an activation to a few numbers, on its device, with no wait and no branch on its values."""

from __future__ import annotations

import math
from itertools import count
from typing import Any

import torch
from torch import Tensor

from miniai.tensors import tensors_in, widen

N_BINS, TOP = 40, 10.0
SAMPLE = 16_384  # values behind a histogram
FEW = 8192  # values, below which the number of operations matters more than their speed
CHUNK = 2**18  # values that stay in the cache between two operations

# The columns of a recorded row. `distribution` gives those up to HIST, and `ActivationStats` adds the rest.
MEAN, STD, HIST = 0, 1, slice(2, 2 + N_BINS)
STATS: tuple[int | slice, ...] = (MEAN, STD, HIST)  # what `hook.stats` lists
SIGNAL, DEAD, SATURATED, N_COLUMNS = range(HIST.stop, HIST.stop + 4)


def first_tensor(output: Any) -> Tensor | None:
    """The tensor that stands for a layer's output, if it has one with dense values."""
    tensor = output if isinstance(output, Tensor) else next(tensors_in(output), None)
    return tensor if tensor is not None and tensor.layout == torch.strided and tensor.numel() else None


def real(x: Tensor) -> Tensor:
    """`x` outside autograd, as real floating-point numbers."""
    x = x.detach()
    return x if x.is_floating_point() else x.abs() if x.is_complex() else x.float()


def flat(x: Tensor) -> Tensor:
    """The values in the order of memory: a view of any dense layout, channels_last included."""
    if not x.is_contiguous():
        x = x.permute(sorted(range(x.ndim), key=x.stride, reverse=True))
    return x.reshape(-1)


def sample(values: Tensor) -> Tensor:
    """About `SAMPLE` of `values`, evenly spaced. It draws no random numbers."""
    n = len(values)
    if n < 2 * SAMPLE:
        return widen(values)
    # A stride with no factor in common with any dimension visits every channel and position in turn.
    stride = next(stride for stride in count(n // SAMPLE) if math.gcd(stride, n) == 1)
    return widen(values[::stride]).contiguous()


def moments(values: Tensor, some: Tensor) -> Tensor:
    """The mean and the deviation of `values`, given a sample of them."""
    n = len(values)
    if n < FEW or not values.is_cpu:
        return torch.stack(torch.std_mean(widen(values), correction=min(1, n - 1))[::-1]).float()
    # On the CPU two sums are many times faster than `std_mean`. Taken about a value near the mean they lose no
    # digits, and taken in chunks they need no copy of the whole.
    centre = some.mean(0, keepdim=True).nan_to_num_(0.0, 0.0, 0.0)
    sums, shifted = [], None
    for chunk in values.split(CHUNK):
        shifted = torch.sub(chunk, centre, out=shifted if len(chunk) == CHUNK else None)
        sums += [shifted.sum(0, keepdim=True), shifted.mul_(shifted).sum(0, keepdim=True)]
    total, squares = sums if n <= CHUNK else torch.stack(sums).unflatten(0, (-1, 2)).sum(0).unbind()
    offset = total / n
    deviation = squares.sub_(total.mul_(offset)).clamp_(min=0).div_(max(n - 1, 1)).sqrt_()
    return torch.cat([centre.add_(offset), deviation]).float()


def histogram(values: Tensor) -> Tensor:
    """The magnitudes counted in `N_BINS` bins from 0 to `TOP`. The last takes larger and non-finite ones too."""
    if len(values) > 16 * CHUNK:
        return torch.stack([histogram(chunk) for chunk in values.split(16 * CHUNK)]).sum(0)
    bins = values.abs().mul_(N_BINS / TOP).nan_to_num_(N_BINS).clamp_(max=N_BINS - 1).long()
    # On CUDA `bincount` waits and `histc` is refused in deterministic mode. On the CPU `histc` is the slowest.
    counts = torch.zeros(N_BINS, dtype=torch.int32, device=values.device)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32)).float()


def distribution(x: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
    """A row of the mean, the deviation and the histogram of `x`, and the sample of its values."""
    values = flat(x)
    some = sample(values)
    counts = histogram(values) if exact or len(some) == len(values) else histogram(some) * (len(values) / len(some))
    return torch.cat([moments(values, some), counts]), some


def mean_and_spread(x: Tensor) -> Tensor:
    """A row of the mean of all values, which shows a single NaN, and the deviation of a sample of them."""
    values = flat(x)
    return torch.stack([widen(values).mean(), sample(values).std(correction=0)]).float()


def variation(x: Tensor, channels_first: bool) -> Tensor:
    """How much each unit (a channel or a feature) changes between the examples of a part of the batch.

    For normal values that is their deviation. It is NaN where there is only one example.
    """
    if x.ndim < 2:
        x = x.reshape(-1, 1)
    n_examples = max(2 * SAMPLE // math.prod(x.shape[1:]), 8)
    examples = widen(x[:: max(len(x) // n_examples, 1)])
    change = (examples[1:] - examples[:-1]).abs_().sum(0)
    n_terms = (len(examples) - 1) * change.numel()
    if change.ndim > 1:
        change = change.flatten(1).sum(1) if channels_first else change.flatten(0, -2).sum(0)
    return change.float() * (math.sqrt(math.pi) / 2 * len(change) / n_terms if n_terms else math.nan)
