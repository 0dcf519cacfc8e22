"""What `ActivationStats` keeps about one place in a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from miniai.activations.hooks import Record
from miniai.activations.measure import N_COLUMNS, distribution, variation

_FEATURES_LAST = (nn.Linear, nn.RNNBase, nn.Embedding, nn.LayerNorm, nn.MultiheadAttention)
_STILL = 1e-5  # of the liveliest unit's variation: GELU and its kin never give exactly zero


class Traits(NamedTuple):
    """What is known of a module without running it."""

    channels_first: bool  # whether its units lie along dimension 1, not the last
    flat_beyond: tuple[float, float] | None  # a centre, and the distance from it where its output stops rising
    wraps: bool  # whether it is made of other modules
    scalable: bool  # whether LSUV sets the weights that lead to it


def _flat_beyond(module: nn.Module) -> tuple[float, float] | None:
    if isinstance(module, (nn.Tanh, nn.Softsign)) or getattr(module, "mode", None) in ("LSTM", "GRU", "RNN_TANH"):
        return 0.0, 0.97
    if isinstance(module, (nn.Sigmoid, nn.Hardsigmoid)):
        return 0.5, 0.485
    if isinstance(module, nn.Hardtanh):  # ReLU6 is one, and its floor at 0 is no saturation
        return 0.0, 0.97 * module.max_val
    return (0.0, 0.97 * ceiling) if isinstance(ceiling := getattr(module, "maxv", None), (int, float)) else None


def traits_of(model: nn.Module, modules: list[nn.Module]) -> Iterator[Traits]:
    """The traits of each module. Its units lie where those of the last layer with weights, up to its end, do."""
    known, channels_first, scalable = {}, True, True

    def visit(module: nn.Module) -> None:
        nonlocal channels_first, scalable
        if isinstance(module, (nn.modules.conv._ConvNd, *_FEATURES_LAST)):
            channels_first = not isinstance(module, _FEATURES_LAST)
        if next(module.parameters(recurse=False), None) is not None:
            scalable = isinstance(module, (nn.modules.conv._ConvNd, nn.Linear))
        known[id(module)] = channels_first, scalable

    model.apply(visit)
    for module in modules:
        channels_first, scalable = known.get(id(module), (True, False))
        yield Traits(channels_first, _flat_beyond(module), any(True for _ in module.children()), scalable)


def measure(xs: Tensor, traits: Traits, exact: bool) -> Tensor:
    """For each of a stack of outputs, the columns of `measure.py`, and then for each unit 1 if it does not vary."""
    rows, some = distribution(xs, exact)
    change = variation(xs, traits.channels_first)
    still = (change <= change.amax(1, keepdim=True) * _STILL).float()
    if traits.flat_beyond is None:
        saturated = rows.new_zeros(len(xs))
    else:
        centre, distance = traits.flat_beyond
        saturated = ((some - centre).abs_() > distance).float().mean(1)
    return torch.cat([rows, torch.stack([change.mean(1), still.mean(1), saturated], 1), still], 1)


class Layer(Record):
    """The record of one call of a module in the forward pass. A module that runs three times has three."""

    def __init__(self, name: str, scalable: bool) -> None:
        super().__init__(name)
        self.scalable = scalable
        self._last_varied = torch.zeros(0)

    @property
    def last_varied(self) -> Tensor:
        """For each unit, the number of rows up to the last one in which it varied."""
        self.series.settle()
        return self._last_varied

    def add(self, step: int, measured: Tensor) -> None:
        """Keep what `measure` gave for one output."""
        self.series.append(measured, step, self._unpack)

    def defer(self, step: int, x: Tensor, measure: Callable[[Tensor], Tensor]) -> None:
        """Keep the copy of a small output, to be measured with later ones."""
        self.series.defer(x, step, lambda xs: self._unpack(measure(xs)))

    def _unpack(self, measured: Tensor) -> Tensor:
        """Take in which units vary, and return the rows that the series is about to get."""
        varies = measured[:, N_COLUMNS:] == 0
        done, device = self.series.n_measured, varies.device
        if self._last_varied.shape != varies.shape[1:]:
            self._last_varied = torch.full(varies.shape[1:], done, device=device)
        numbers = torch.arange(done + 1, done + 1 + len(varies), device=device)
        self._last_varied = torch.where(varies, numbers[:, None], self._last_varied.to(device)).amax(0)
        return measured[:, :N_COLUMNS]

    def state_dict(self) -> dict[str, Any]:
        """All that is kept."""
        return {
            "name": self.name,
            "scalable": self.scalable,
            "varied": self.last_varied.cpu(),
            **self.series.state_dict(),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Layer:
        """The layer that gave `state`."""
        layer = cls(state["name"], state["scalable"])
        layer._last_varied = state["varied"]
        layer.load_series(state)
        return layer
