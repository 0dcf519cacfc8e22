"""What the benchmarks share: interleaved timing, tables, and the small CNN."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn


def seconds(run: Callable[[], object]) -> float:
    """The wall time of one call, with the device's queue drained before and after."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    run()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(runs: dict[str, Callable[[], object]], rounds: int = 5, warm_up: int = 1) -> dict[str, float]:
    """The median seconds of each contender. They take turns, so a drift in the machine's speed reaches all."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            times[name].append(seconds(run))
    return {name: statistics.median(taken[warm_up:]) for name, taken in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) + " |", flush=True)


def small_cnn() -> nn.Sequential:
    """Five stride-2 convolutions, 1-8-16-32-64-10, for 28 x 28 images: six children with the `Flatten`."""
    shapes = [(1, 8, 5), (8, 16, 3), (16, 32, 3), (32, 64, 3)]
    blocks = [nn.Sequential(nn.Conv2d(ni, nf, ks, 2, ks // 2), nn.ReLU()) for ni, nf, ks in shapes]
    return nn.Sequential(*blocks, nn.Conv2d(64, 10, 3, 2, 1), nn.Flatten())
