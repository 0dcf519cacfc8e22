"""Fashion-MNIST accuracy after one epoch, with and without LSUV, on four seeds: `python -m benchmarks.lsuv`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch.nn.functional as F
from torch import nn

from benchmarks.harness import print_table, small_cnn
from miniai.datasets import DataLoaders, fashion_mnist_arrays
from miniai.init import LSUVCB, BatchTransformCB, set_seed
from miniai.learner import DeviceCB, MetricsCB, MomentumLearner
from miniai.training import accuracy

SEEDS = range(4)
NORMALISE = BatchTransformCB(lambda batch: ((batch[0] - 0.2860) / 0.3530, batch[1]))


def deep_mlp() -> nn.Module:
    """Twenty linear layers, 64 wide."""
    hidden = [m for ni, nf in pairwise([28 * 28, *[64] * 19]) for m in (nn.Linear(ni, nf), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))


def score(make: Callable[[], nn.Module], dls: DataLoaders, lr: float, cbs: list[Any], seed: int) -> str:
    set_seed(seed)
    metrics = MetricsCB(accuracy)
    metrics._log = lambda row: None  # type: ignore[method-assign]
    MomentumLearner(make(), dls, F.cross_entropy, lr, [DeviceCB(), metrics, *cbs]).fit(1)
    return f"{metrics.history[-1]['accuracy']:.1%}"


def rows() -> Iterator[list[object]]:
    train, test = fashion_mnist_arrays()
    for make, batch_size, lr, cbs in [(small_cnn, 1024, 0.2, []), (deep_mlp, 256, 0.01, [NORMALISE])]:
        dls = DataLoaders.from_tensors(train, test, batch_size)
        for start, extra in [("default", []), ("LSUV", [LSUVCB()])]:
            scores = [score(make, dls, lr, [*cbs, *extra], seed) for seed in SEEDS]
            yield [make.__name__, batch_size, str(lr), start, *scores]


if __name__ == "__main__":
    print_table(["Model", "Batch", "Rate", "Start", *(f"Seed {seed}" for seed in SEEDS)], rows())
