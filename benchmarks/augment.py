"""Batch augmentation against torchvision's v2 transforms, applied per sample. The aim is at least 5x."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn
from torchvision.transforms import v2

from benchmarks.harness import print_table, race
from miniai.augment import RandCrop, RandErase, RandFlip
from miniai.tensors import def_device

SAMPLES = 4096  # per timing


def contenders(side: int) -> dict[str, tuple[nn.Module, nn.Module]]:
    """Ours and theirs. Their erasing draws one patch of our size, where ours draws two on average."""
    return {
        "crop": (RandCrop(1), v2.RandomCrop(side, padding=1)),
        "flip": (RandFlip(), v2.RandomHorizontalFlip()),
        "erase": (RandErase(), v2.RandomErasing(p=1, scale=(0.04, 0.04), ratio=(1, 1), value="random")),
    }


def speeds(ours: nn.Module, theirs: nn.Module, x: torch.Tensor) -> tuple[float, float, float]:
    """Microseconds a batch for each, and their ratio."""
    repeats = SAMPLES // len(x)

    def run_ours() -> None:
        for _ in range(repeats):
            ours(x)

    def run_theirs() -> None:
        for _ in range(repeats):
            torch.stack([theirs(image) for image in x])

    times = race({"ours": run_ours, "theirs": run_theirs})
    return times["ours"] / repeats * 1e6, times["theirs"] / repeats * 1e6, times["theirs"] / times["ours"]


def rows() -> Iterator[tuple[object, ...]]:
    for channels, side in ((1, 28), (3, 32)):
        for batch_size in (64, 1024):
            x = torch.rand(batch_size, channels, side, side, device=def_device)
            for name, (ours, theirs) in contenders(side).items():
                yield name, f"{channels} x {side} x {side}", batch_size, *speeds(ours, theirs, x)


if __name__ == "__main__":
    print_table(["Transform", "Images", "Batch", "miniai (µs)", "torchvision (µs)", "Times faster"], rows())
