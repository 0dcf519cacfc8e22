"""The convolution block, and putting batches on a device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.data import default_collate

from miniai.tensors import def_device, to_device

__all__ = ["collate_device", "conv", "def_device", "to_device"]

Activation = Callable[..., Any] | bool | None
Norm = Callable[[int], nn.Module] | None


def make_activation(act: Activation) -> nn.Module | None:
    """The module that `act` stands for: a module itself, what a factory makes, ReLU for True, or None."""
    if act is None or isinstance(act, bool):
        return nn.ReLU() if act else None
    if isinstance(act, nn.Module):
        return act
    remedy = "Pass a module or a factory of one, such as nn.ReLU or partial(GeneralRelu, leak=0.1)."
    try:
        module = act()
    except TypeError as error:
        raise TypeError(f"act={act!r} cannot be called with no arguments. {remedy}") from error
    if not isinstance(module, nn.Module):
        raise TypeError(f"act={act!r} made a {type(module).__name__}, not a module. {remedy}")
    return module


def conv(
    ni: int,
    nf: int,
    ks: int = 3,
    stride: int = 2,
    act: Activation = nn.ReLU,
    norm: Norm = None,
    bias: bool | None = None,
) -> nn.Module:
    """`Sequential(Conv2d[, norm(nf)][, act])` from `ni` to `nf` channels, padded by `ks // 2`.

    `act` is a factory, a module, True for ReLU, or False or None for none. `act=False` with no norm gives the bare
    `Conv2d`. The convolution has a bias, also before a norm, unless `bias=False`.
    """
    layer = nn.Conv2d(ni, nf, ks, stride, padding=ks // 2, bias=bias is None or bias)
    if act is False and not norm:
        return layer
    parts = (layer, norm(nf) if norm else None, make_activation(act))
    return nn.Sequential(*(part for part in parts if part is not None))


def collate_device(b: Any) -> Any:
    """A `collate_fn` that stacks the samples `b` and moves the batch to `def_device`."""
    return to_device(default_collate(b))
