"""The networks that a config can name. Each takes the images' (channels, height, width) and the number of classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from miniai.conv import conv
from miniai.init import init_weights
from miniai.resnet import ResBlock

Shape = Sequence[int]
Factory = Callable[[], nn.Module]

GRID = 3  # the most cells a side that a hidden layer reads

_ACTIVATIONS: dict[str, Factory] = {"relu": partial(nn.ReLU, inplace=True), "gelu": nn.GELU}
_NORM_MOMENTUM = 0.3  # in so short a run, the default lags behind the weights
_norm = partial(nn.BatchNorm2d, momentum=_NORM_MOMENTUM)


class Stage(nn.Module):
    """A convolution and a max pool that halves the map, then a residual branch of `depth` convolutions."""

    def __init__(self, ni: int, nf: int, depth: int, act: Factory, padded: bool = True) -> None:
        super().__init__()
        convolve, pool = nn.Conv2d(ni, nf, 3, padding=int(padded), bias=False), nn.MaxPool2d(2, ceil_mode=not padded)
        # Pooling first leaves the norm and the activation a quarter of the work.
        self.down = nn.Sequential(convolve, pool, _norm(nf), act())
        self.branch = nn.Sequential(*(conv(nf, nf, 3, 1, act, _norm, bias=False) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.down(x)
        return x + self.branch(x) if self.branch else x


class ScaledLinear(nn.Linear):
    """A linear layer with a quarter of the output, which keeps the first predictions near uniform."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) * 0.25


def speednet(
    shape: Shape,
    num_classes: int,
    widths: Sequence[int] = (16, 40, 96),
    depth: int = 1,
    stem: int = 0,
    act: str = "relu",
    pad_odd: bool = True,
    hidden: int = 0,
    dirac: bool = False,
) -> nn.Sequential:
    """A `Stage` for each of `widths`, a global max pool and a linear head. `act` is "relu" or "gelu".

    `stem` is the width of a convolution in front of the stages, or 0 for none. With `pad_odd=False`, a stage does not
    pad a map whose sides are odd. Its output is as large, for less work: a 7 x 7 map takes half of it.

    With `hidden`, a fully connected layer of that width takes the place of the last stage's branch and of the global
    pool. It reads the map as a grid of up to 3 x 3 cells, so it knows where a feature is, which suits centred objects.
    With `dirac`, the first filters of each stage start by passing their input on, which speeds up a short run.
    """
    if act not in _ACTIVATIONS:
        raise ValueError(f"act must be one of {list(_ACTIVATIONS)}, not {act!r}.")
    channels, *sides = shape
    if not widths or min(sides) >> len(widths) < 1:
        raise ValueError(f"images of shape {shape} cannot be halved {len(widths)} times. Raise `data.size`.")
    layers = [conv(channels, stem, 3, 1, _ACTIVATIONS[act])] if stem else []
    depths = [depth] * (len(widths) - 1) + [0 if hidden else depth]
    for (ni, nf), n in zip(pairwise([stem or channels, *widths]), depths):
        stage = Stage(ni, nf, n, _ACTIVATIONS[act], padded=pad_odd or any(side % 2 == 0 for side in sides))
        if dirac:
            nn.init.dirac_(stage.get_parameter("down.0.weight")[:ni])
        layers.append(stage)
        sides = [side // 2 for side in sides]
    if hidden:
        layers.append(_hidden_layer(widths[-1], sides, hidden, _ACTIVATIONS[act]))
    else:  # the adaptive kind of pool has no repeatable backward pass on CUDA
        layers += [nn.MaxPool2d((sides[0], sides[1])), nn.Flatten()]
    return nn.Sequential(*layers, ScaledLinear(hidden or widths[-1], num_classes, bias=False))


def _hidden_layer(channels: int, sides: Sequence[int], width: int, act: Factory) -> nn.Sequential:
    height, breadth = (math.ceil(side / GRID) for side in sides)  # of a cell
    n_cells = math.ceil(sides[0] / height) * math.ceil(sides[1] / breadth)
    pool, linear = nn.MaxPool2d((height, breadth), ceil_mode=True), nn.Linear(channels * n_cells, width, bias=False)
    return nn.Sequential(pool, nn.Flatten(), linear, nn.BatchNorm1d(width, momentum=_NORM_MOMENTUM), act())


class GlobalMean(nn.Module):
    """The mean of each channel, which for a 1 x 1 map is its one value."""

    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))


def resnet(shape: Shape, num_classes: int, widths: Sequence[int] = (8, 16, 32, 64, 128, 256), ks: int = 3) -> nn.Module:
    """The ResNet of fast.ai's course: a `ResBlock` of kernel size `ks`, then one of stride 2 for each further width."""
    model = nn.Sequential(
        ResBlock(shape[0], widths[0], ks=ks, norm=nn.BatchNorm2d),
        *(ResBlock(ni, nf, stride=2, norm=nn.BatchNorm2d) for ni, nf in pairwise(widths)),
        GlobalMean(),
        nn.Linear(widths[-1], num_classes, bias=False),
        nn.BatchNorm1d(num_classes),
    )
    return model.apply(partial(init_weights, leaky=0.1))


def small_cnn(shape: Shape, num_classes: int) -> nn.Sequential:
    """Five stride-2 convolutions with no norm and torch's default weights: easy to break, and to repair."""
    blocks = [conv(shape[0], 8, ks=5), conv(8, 16), conv(16, 32), conv(32, 64)]
    return nn.Sequential(*blocks, conv(64, num_classes, act=False), GlobalMean())


MODELS: dict[str, Callable[..., nn.Module]] = {"speednet": speednet, "resnet": resnet, "small_cnn": small_cnn}
