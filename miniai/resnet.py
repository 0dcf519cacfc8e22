"""The residual block."""

from __future__ import annotations

from functools import partial

from torch import Tensor, nn

from miniai.conv import Activation, Norm, conv, make_activation
from miniai.layers import GeneralRelu

__all__ = ["ResBlock", "act_gr"]

act_gr = partial(GeneralRelu, leak=0.1, sub=0.4)
act_gr.__doc__ = "Make a `GeneralRelu` with leak 0.1 and sub 0.4, whose output has a mean near 0 for normal input."


class ResBlock(nn.Module):
    """`act(convs(x) + idconv(pool(x)))`, from `ni` to `nf` channels.

    `convs` is two convolutions, each with `norm`; the second has the stride. On the shortcut, `pool` averages where
    the stride is above 1, and `idconv` is a 1 x 1 convolution where the widths differ.
    """

    def __init__(
        self, ni: int, nf: int, stride: int = 1, ks: int = 3, act: Activation = act_gr, norm: Norm = None
    ) -> None:
        super().__init__()
        if ks % 2 == 0:
            raise ValueError(f"ResBlock got ks={ks}, which would make its two paths differ in size. Give an odd ks.")
        self.convs = nn.Sequential(conv(ni, nf, ks, 1, act, norm), conv(nf, nf, ks, stride, None, norm))
        self.idconv = nn.Identity() if ni == nf else conv(ni, nf, ks=1, stride=1, act=None)
        self.pool = nn.Identity() if stride == 1 else nn.AvgPool2d(stride, ceil_mode=True)
        last = make_activation(act)
        self.act = nn.Identity() if last is None else last

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.convs(x) + self.idconv(self.pool(x)))
