"""The cost of an optimizer step, against torch's foreach Adam: `python -m benchmarks.optimizers`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import nn, optim

from benchmarks.harness import print_table, race, small_cnn
from miniai.resnet import ResBlock
from miniai.sgd import AdaBound, Muon, fused
from miniai.tensors import ModelParameters, def_device

OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "Adam": partial(optim.Adam, foreach=True),
    "AdaBound": AdaBound,
    "AMSBound": partial(AdaBound, amsbound=True),
    "fused(Adam)": fused(optim.Adam),
    "Muon, 3 steps": partial(Muon, ns_steps=3),
}


def resnet() -> nn.Module:
    blocks = [ResBlock(ni, nf, 2, norm=nn.BatchNorm2d) for ni, nf in pairwise((1, 8, 16, 32, 64, 128, 256))]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 10))


def stepper(model: nn.Module, opt_func: Callable[..., Any], n_steps: int) -> Callable[[], None]:
    opt = opt_func(ModelParameters(model.to(def_device)), 1e-3)
    for p in model.parameters():
        p.grad = torch.randn_like(p)

    def run() -> None:
        for _ in range(n_steps):
            opt.step()

    return run


def row(make: Callable[[], nn.Module], n_steps: int) -> list[object]:
    times = race({name: stepper(make(), f, n_steps) for name, f in OPTIMIZERS.items()}, rounds=9)
    adam = times.pop("Adam")
    size = sum(p.numel() for p in make().parameters())
    return [make.__name__, f"{size:,}", 1e3 * adam / n_steps, *(f"{t / adam:.2f}x" for t in times.values())]


def main() -> None:
    print(
        f"One step on {def_device}. The target for AdaBound is at most 1.5x. A step does not depend on the batch size."
    )
    header = ["Model", "Parameters", "foreach Adam, ms", *list(OPTIMIZERS)[1:]]
    print_table(header, (row(*case) for case in [(small_cnn, 200), (resnet, 20)]))


if __name__ == "__main__":
    main()
