"""The zoo's architectures, for Fashion-MNIST, each with an optimizer and a rate at which it trains well."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim

from miniai.conv import conv
from miniai.init import init_weights
from miniai.resnet import ResBlock, act_gr

Factory = Callable[..., nn.Module]
SGD = partial(optim.SGD, momentum=0.9)


class Species(NamedTuple):
    build: Callable[[], nn.Sequential]
    opt_func: Callable[..., Any]
    lr: float


def mlp(widths: list[int], act: Factory, norm: Factory | None = None, dropout: float = 0.0) -> nn.Sequential:
    layers: list[nn.Module] = [nn.Flatten()]
    for ni, nf in pairwise([784, *widths]):
        layers += [nn.Linear(ni, nf), *([norm(nf)] if norm else []), act(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(widths[-1], 10))


def cnn(widths: list[int], act: Factory, norm: Factory | None = None, kaiming: bool = False) -> nn.Sequential:
    blocks = [conv(ni, nf, act=act, norm=norm) for ni, nf in pairwise([1, *widths])]
    side = -(-28 // 2 ** len(widths))
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(widths[-1] * side**2, 10))
    return model.apply(init_weights) if kaiming else model


def lenet(act: Factory, pool: Factory) -> nn.Sequential:
    features = [nn.Conv2d(1, 6, 5, 2), act(), pool(2), nn.Conv2d(6, 16, 3), act()]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(256, 64), act(), nn.Linear(64, 10))


def conv1d(act: Factory) -> nn.Sequential:
    """Reads the rows of an image as channels."""
    features = [nn.Conv1d(28, 32, 3, 2), act(), nn.Conv1d(32, 32, 3, 2), act()]
    return nn.Sequential(nn.Flatten(1, 2), *features, nn.Flatten(), nn.Linear(192, 10))


def resnet(widths: list[int], act: Factory, norm: Factory | None = None) -> nn.Sequential:
    blocks = [ResBlock(ni, nf, 2, act=act, norm=norm) for ni, nf in pairwise(widths)]
    stem = conv(1, widths[0], ks=5, stride=3, act=act, norm=norm)
    return nn.Sequential(stem, *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * widths[-1], 10))


class Recurrent(nn.Module):
    """Reads an image four rows at a time, and gives the last state."""

    def __init__(self, cell: Factory, width: int, depth: int) -> None:
        super().__init__()
        self.rnn = cell(112, width, depth, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.rnn(x.reshape(-1, 7, 112))[0][:, -1]


def recurrent(cell: Factory, width: int, depth: int = 1) -> nn.Sequential:
    return nn.Sequential(Recurrent(cell, width, depth), nn.Linear(width, 10))


class Transformer(nn.Module):
    """Reads an image as seven tokens of four rows, and gives their mean."""

    def __init__(self, width: int, depth: int, **kw: Any) -> None:
        super().__init__()
        self.embed = nn.Linear(112, width)
        self.position = nn.Parameter(torch.randn(7, width) * 0.1)
        layers = (nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, **kw) for _ in range(depth))
        self.layers = nn.Sequential(*layers)

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.embed(x.reshape(-1, 7, 112)) + self.position).mean(1)


def transformer(width: int, depth: int, **kw: Any) -> nn.Sequential:
    return nn.Sequential(Transformer(width, depth, **kw), nn.Linear(width, 10))


# The thresholds of the diagnosis were set on these.
TUNING = {
    "MLP, ReLU": Species(lambda: mlp([96, 64, 64], nn.ReLU), SGD, 0.03),
    "MLP, Tanh": Species(lambda: mlp([64] * 4, nn.Tanh), SGD, 0.03),
    "MLP, GELU, BatchNorm": Species(lambda: mlp([64] * 3, nn.GELU, nn.BatchNorm1d), optim.Adam, 3e-3),
    "MLP, Sigmoid": Species(lambda: mlp([96], nn.Sigmoid), optim.Adam, 3e-3),
    "CNN, ReLU": Species(lambda: cnn([8, 16, 32], nn.ReLU), optim.AdamW, 5e-3),
    "CNN, LeakyReLU, BatchNorm": Species(lambda: cnn([8, 16, 16], nn.LeakyReLU, nn.BatchNorm2d), SGD, 0.03),
    "CNN, GeneralRelu, Kaiming": Species(lambda: cnn([8, 16, 32, 32], act_gr, kaiming=True), SGD, 0.02),
    "ResNet, ReLU, BatchNorm": Species(lambda: resnet([8, 16], nn.ReLU, nn.BatchNorm2d), optim.AdamW, 5e-3),
    "GRU": Species(lambda: recurrent(nn.GRU, 48), optim.Adam, 5e-3),
    "Transformer, post-norm": Species(lambda: transformer(24, 1), optim.AdamW, 3e-3),
}

HELD_OUT = {
    "MLP, SiLU, LayerNorm": Species(lambda: mlp([80] * 3, nn.SiLU, nn.LayerNorm), SGD, 0.03),
    "MLP, ELU, dropout": Species(lambda: mlp([64] * 5, nn.ELU, dropout=0.1), optim.AdamW, 2e-3),
    "MLP, ReLU, RMSprop": Species(lambda: mlp([128, 32], nn.ReLU), optim.RMSprop, 1e-3),
    "LeNet, Tanh": Species(lambda: lenet(nn.Tanh, nn.AvgPool2d), SGD, 0.05),
    "CNN, GELU, GroupNorm": Species(lambda: cnn([8, 16, 24], nn.GELU, partial(nn.GroupNorm, 2)), optim.Adam, 4e-3),
    "Conv1d, ReLU": Species(lambda: conv1d(nn.ReLU), SGD, 0.04),
    "ResNet, GeneralRelu": Species(lambda: resnet([8, 12, 24], act_gr), optim.Adam, 5e-3),
    "ResNet, SiLU, BatchNorm": Species(lambda: resnet([6, 12], nn.SiLU, nn.BatchNorm2d), SGD, 0.05),
    "LSTM": Species(lambda: recurrent(nn.LSTM, 40, 2), optim.Adam, 1e-2),
    "Transformer, pre-norm": Species(lambda: transformer(16, 2, norm_first=True, activation="gelu"), optim.Adam, 5e-3),
}
