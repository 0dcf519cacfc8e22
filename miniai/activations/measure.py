"""Reductions of activations to a few numbers, on their device, with no wait and no branch on their values.

They take a stack of activations along dimension 0, and give each one the same bits as in a stack of its own.
"""

from __future__ import annotations

import math
from itertools import count
from typing import Any

import torch
from torch import Tensor

from miniai.tensors import tensors_in, widen

N_BINS, TOP = 40, 10.0
SAMPLE = 16_384  # values behind a histogram
CHUNK = 2**18  # values that stay in the cache between two operations

# The columns of a recorded row. `distribution` gives those up to HIST, and `ActivationStats` adds the rest.
MEAN, STD, HIST = 0, 1, slice(2, 2 + N_BINS)
STATS: tuple[int | slice, ...] = (MEAN, STD, HIST)  # what `hook.stats` lists
SIGNAL, DEAD, SATURATED, N_COLUMNS = range(HIST.stop, HIST.stop + 4)


def first_tensor(output: Any) -> Tensor | None:
    """The tensor that stands for a layer's output, if it has one with dense values."""
    tensor = next(tensors_in(output), None)
    return tensor if tensor is not None and tensor.layout == torch.strided and tensor.numel() else None


def real(x: Tensor) -> Tensor:
    """`x` outside autograd, as real floating-point numbers."""
    x = x.detach()
    return x if x.is_floating_point() else x.abs() if x.is_complex() else x.float()


def flat(xs: Tensor) -> Tensor:
    """A row of values for each of `xs`, in the order of memory: a view of any dense layout, channels_last included."""
    if not xs.is_contiguous():
        xs = xs.permute(0, *sorted(range(1, xs.ndim), key=xs.stride, reverse=True))
    return xs.reshape(len(xs), -1)


def sample(values: Tensor) -> Tensor:
    """About `SAMPLE` of each row of `values`, evenly spaced. It draws no random numbers."""
    n = values.shape[1]
    # A stride with no factor in common with any dimension visits every channel and position in turn.
    stride = next(stride for stride in count(max(n // SAMPLE, 1)) if math.gcd(stride, n) == 1)
    return widen(values[:, ::stride]).contiguous()


def moments(values: Tensor, some: Tensor) -> Tensor:
    """The mean and the deviation of each row of `values`, given a sample of them."""
    n = values.shape[1]
    if not values.is_cpu:
        return torch.stack(torch.std_mean(widen(values), 1, correction=min(1, n - 1))[::-1], 1).float()
    # On the CPU two sums are many times faster than `std_mean`. Taken about a value near the mean they lose no
    # digits, and taken in chunks they need no copy of the whole.
    centre = some.mean(1, keepdim=True).nan_to_num_(0.0, 0.0, 0.0)
    sums, shifted = [], None
    for chunk in values.split(CHUNK, 1):
        shifted = torch.sub(chunk, centre, out=shifted if chunk.shape[1] == CHUNK else None)
        sums += [shifted.sum(1, keepdim=True), shifted.mul_(shifted).sum(1, keepdim=True)]
    total, squares = sums if n <= CHUNK else torch.stack(sums).unflatten(0, (-1, 2)).sum(0).unbind()
    offset = total / n
    deviation = squares.sub_(total.mul_(offset)).clamp_(min=0).div_(max(n - 1, 1)).sqrt_()
    return torch.cat([centre.add_(offset), deviation], 1).float()


def histogram(values: Tensor) -> Tensor:
    """Each row's magnitudes counted in `N_BINS` bins from 0 to `TOP`. The last takes larger and non-finite ones too."""
    # On CUDA `bincount` waits and `histc` is refused in deterministic mode. On the CPU `histc` is the slowest.
    counts = torch.zeros(len(values), N_BINS, dtype=torch.int32, device=values.device)
    for chunk in values.split(16 * CHUNK, 1):
        bins = chunk.abs().mul_(N_BINS / TOP).nan_to_num_(N_BINS).clamp_(max=N_BINS - 1).long()
        counts.scatter_add_(1, bins, counts.new_ones(()).expand_as(bins))
    return counts.float()


def distribution(xs: Tensor, exact: bool) -> tuple[Tensor, Tensor]:
    """For each of `xs`, a row of its mean, deviation and histogram, and the sample of its values."""
    values = flat(xs)
    some = sample(values)
    counts = histogram(values) if exact else histogram(some) * (values.shape[1] / some.shape[1])
    return torch.cat([moments(values, some), counts], 1), some


def mean_of(xs: Tensor) -> Tensor:
    """For each of `xs`, a row of its mean. That is over all values, so it shows a single NaN."""
    return widen(flat(xs)).mean(1, keepdim=True)


def mean_and_spread(xs: Tensor) -> Tensor:
    """For each of `xs`, a row of its mean and the deviation of its sample."""
    return torch.cat([mean_of(xs), sample(flat(xs)).std(1, correction=0, keepdim=True)], 1)


def variation(xs: Tensor, channels_first: bool) -> Tensor:
    """For each of `xs`, how much each unit (a channel or a feature) changes between examples of a part of the batch.

    For normal values that is their deviation. It is NaN where there is only one example.
    """
    if xs.ndim < 3:
        xs = xs.reshape(len(xs), -1, 1)
    n_examples = max(2 * SAMPLE // math.prod(xs.shape[2:]), 8)
    examples = widen(xs[:, :: max(xs.shape[1] // n_examples, 1)])
    change = (examples[:, 1:] - examples[:, :-1]).abs_().sum(1)
    n_terms = (examples.shape[1] - 1) * math.prod(change.shape[1:])
    if change.ndim > 2:
        change = change.flatten(2).sum(2) if channels_first else change.flatten(1, -2).sum(1)
    return change.float() * (math.sqrt(math.pi) / 2 * change.shape[1] / n_terms if n_terms else math.nan)
