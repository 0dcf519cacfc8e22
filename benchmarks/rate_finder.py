"""One epoch of Fashion-MNIST at the suggested rate, against the best rate of a grid. The aim is within 2 points.

The rule for the suggestion was fitted on other models and seeds. This takes about a quarter of an hour.
"""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from functools import partial
from statistics import geometric_mean, mean

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from benchmarks.harness import print_table, small_cnn
from miniai.datasets import DataLoaders
from miniai.datasets.fashion import fashion_mnist_arrays
from miniai.init import LSUVCB
from miniai.learner import Learner, MomentumLearner
from miniai.probes import capture_preds, lr_find
from miniai.resnet import ResBlock
from miniai.state import set_seed

SEEDS = range(10, 15)
BATCH_SIZE = 256
GRID_POINTS = 7  # each twice the last

Recipe = Callable[[DataLoaders], Learner]


class LSTMReader(nn.Module):
    """Reads an image as seven strips."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(112, 48, batch_first=True), nn.Linear(48, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(x.view(-1, 7, 112))[0][:, -1])


def mlp(dls: DataLoaders) -> Learner:
    layers = [nn.Linear(784, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 10)]
    return Learner(nn.Sequential(nn.Flatten(), *layers), dls, F.cross_entropy)


def cnn(dls: DataLoaders) -> Learner:
    return MomentumLearner(small_cnn(), dls, F.cross_entropy, cbs=LSUVCB())


def resnet(dls: DataLoaders) -> Learner:
    blocks = [ResBlock(ni, nf, stride=2, norm=nn.BatchNorm2d) for ni, nf in ((8, 16), (16, 16))]
    model = nn.Sequential(nn.Conv2d(1, 8, 4, 4), *blocks, nn.Flatten(), nn.Linear(64, 10))
    return Learner(model, dls, F.cross_entropy, opt_func=partial(optim.SGD, momentum=0.9))


def lstm(dls: DataLoaders) -> Learner:
    return Learner(LSTMReader(), dls, F.cross_entropy, opt_func=optim.Adam)


def transformer(dls: DataLoaders) -> Learner:
    strips = [nn.Flatten(), nn.Unflatten(1, (4, 196)), nn.Linear(196, 32)]
    encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    model = nn.Sequential(*strips, encoder, nn.Flatten(), nn.Linear(128, 10))
    return Learner(model, dls, F.cross_entropy, opt_func=optim.AdamW)


def deep_mlp(dls: DataLoaders) -> Learner:
    hidden = [layer for n_in in (784, 96, 96, 96, 96) for layer in (nn.Linear(n_in, 96), nn.SiLU())]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(96, 10))
    return Learner(model, dls, F.cross_entropy, opt_func=partial(optim.SGD, momentum=0.9, nesterov=True))


def strip_cnn(dls: DataLoaders) -> Learner:
    convs = [nn.Conv1d(28, 32, 3, 2), nn.GroupNorm(4, 32), nn.GELU(), nn.Conv1d(32, 32, 3, 2), nn.GELU()]
    model = nn.Sequential(nn.Flatten(1, 2), *convs, nn.Flatten(), nn.Linear(192, 10))
    return Learner(model, dls, F.cross_entropy, opt_func=optim.RMSprop)


# Each with the lowest rate of its grid.
RECIPES: dict[str, tuple[Recipe, float]] = {
    "MLP, SGD": (mlp, 0.02),
    "CNN, LSUV, MomentumLearner": (cnn, 0.005),
    "ResNet, SGD with momentum": (resnet, 0.01),
    "LSTM, Adam": (lstm, 0.001),
    "Transformer, AdamW": (transformer, 0.0005),
    "Deep MLP, SGD with Nesterov": (deep_mlp, 0.005),
    "1-D CNN, RMSprop": (strip_cnn, 0.00025),
}


def load() -> DataLoaders:
    splits = (
        ((torch.tensor(images).view(-1, 1, 28, 28) / 255 - 0.286) / 0.353, torch.tensor(labels))
        for images, labels in fashion_mnist_arrays()
    )
    return DataLoaders.from_tensors(next(splits), next(splits), BATCH_SIZE)


def one_epoch(recipe: Recipe, dls: DataLoaders, seed: int, lr: float | None) -> tuple[float, float]:
    """The rate, which is the suggested one if `lr` is None, and the test accuracy in percent."""
    set_seed(seed)
    learn = recipe(dls)
    with contextlib.redirect_stdout(io.StringIO()):
        lr = lr or lr_find(learn).suggestion
        plt.close()
        if lr is None:
            raise RuntimeError(f"lr_find suggested no rate for {recipe.__name__} with seed {seed}.")
        learn.fit(1, valid=False, lr=lr)
    preds, labels = capture_preds(learn)
    return lr, 100 * (preds.argmax(1) == labels).float().mean().item()


def rows(dls: DataLoaders) -> Iterator[tuple[object, ...]]:
    for name, (recipe, lowest) in RECIPES.items():
        rates, scores = zip(*(one_epoch(recipe, dls, seed, None) for seed in SEEDS))
        grid = {
            lr: mean(one_epoch(recipe, dls, seed, lr)[1] for seed in SEEDS)
            for lr in (lowest * 2**i for i in range(GRID_POINTS))
        }
        best = max(grid, key=grid.__getitem__)
        suggested = f"{geometric_mean(rates):.2g}", mean(scores), min(scores)
        yield name, *suggested, f"{best:g} ({min(grid):g} to {max(grid):g})", grid[best], grid[best] - mean(scores)


if __name__ == "__main__":
    header = ["Model", "Suggested rate", "Accuracy", "Worst seed", "Best rate (grid)", "Its accuracy", "Gap"]
    print_table(header, rows(load()))
