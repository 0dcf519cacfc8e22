"""What `ActivationStats` keeps about one place in a model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from miniai.activations.measure import N_COLUMNS, distribution, variation
from miniai.activations.series import Recorded
from miniai.buffer import Buffer
from miniai.parts import CONVOLUTIONS, WEIGHTED

_FEATURES_LAST = (nn.Linear, nn.RNNBase, nn.Embedding, nn.LayerNorm, nn.MultiheadAttention)
_STILL = 1e-5  # of the liveliest unit's variation: GELU and its kin never give exactly zero


class Traits(NamedTuple):
    """What is known of a module without running it."""

    channels_first: bool  # whether its units lie along dimension 1, not the last
    flat_beyond: tuple[float, float] | None  # a centre, and the distance from it where its output stops rising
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
        if isinstance(module, (*CONVOLUTIONS, *_FEATURES_LAST)):
            channels_first = not isinstance(module, _FEATURES_LAST)
        if next(module.parameters(recurse=False), None) is not None:
            scalable = isinstance(module, WEIGHTED)
        known[id(module)] = channels_first, scalable

    model.apply(visit)
    for module in modules:
        channels_first, scalable = known.get(id(module), (True, False))
        yield Traits(channels_first, _flat_beyond(module), scalable)


def measure(x: Tensor, traits: Traits, exact: bool) -> Tensor:
    """The columns of `measure.py` for an output, and then for each of its units 1 if it does not vary."""
    row, some = distribution(x, exact)
    change = variation(x, traits.channels_first)
    still = (change <= change.amax() * _STILL).float()
    if traits.flat_beyond is None:
        saturated = row.new_zeros(())
    else:
        centre, distance = traits.flat_beyond
        saturated = ((some - centre).abs_() > distance).float().mean()
    return torch.cat([row, torch.stack([change.mean(), still.mean(), saturated]), still])


class Layer(Recorded):
    """The record of one call of a module in the forward pass. A module that runs three times has three."""

    def __init__(self, name: str, scalable: bool, buffer: Buffer) -> None:
        super().__init__(name, buffer)
        self.scalable = scalable
        self._last_varied = np.zeros(0, np.int64)  # for each unit, the number of rows up to the last where it varied

    @property
    def still_for(self) -> np.ndarray:
        """For each unit, the number of recorded batches since it last varied."""
        return len(self.series) - self._last_varied

    def write(self, measured: np.ndarray, step: int) -> None:
        """Keep what `measure` gave, once it is on the CPU."""
        varies, n_before = measured[N_COLUMNS:] == 0, self.series.n_written
        if self._last_varied.shape != varies.shape:
            self._last_varied = np.full(varies.shape, n_before)
        self._last_varied[varies] = n_before + 1
        self.series.write(measured[:N_COLUMNS], step)

    def state_dict(self) -> dict[str, Any]:
        """All that is kept."""
        rows = self.series.state_dict()  # first, as it takes in what is waiting
        return rows | {"name": self.name, "scalable": self.scalable, "varied": torch.tensor(self._last_varied)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`."""
        self.series.load_state_dict(state)
        self._last_varied = state["varied"].numpy().copy()
