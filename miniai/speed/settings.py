"""The settings that can make a step faster, each made of a callback that exists."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from miniai.accel import CompileCB, CudaGraphCB, MixedPrecision
from miniai.callback import Callback, run_cbs
from miniai.callbacks.device import DeviceCB
from miniai.checkpoint.format import load_optimizer
from miniai.sgd.groups import fuse_at_first_step
from miniai.tensors import device_of

if TYPE_CHECKING:
    from miniai.learner import Learner


@contextmanager
def using_threads(n: int | None) -> Iterator[None]:
    """Have torch compute on `n` threads inside this context. None changes nothing."""
    usual = torch.get_num_threads()
    if n:
        torch.set_num_threads(n)
    try:
        yield
    finally:
        if n:
            torch.set_num_threads(usual)


@dataclass(frozen=True)
class SpeedSettings:
    """What `AutoSpeedCB` can change. As text, it is the plain way to set the same."""

    channels_last: bool = False
    precision: str | None = None  # "bfloat16" or "float16"
    fused: bool = False
    threads: int | None = None
    graphs: bool = False
    compiled: bool = False

    def __str__(self) -> str:
        ways = {
            "DeviceCB(channels_last=True)": self.channels_last,
            f"MixedPrecision(dtype=torch.{self.precision})": self.precision,
            "CudaGraphCB()": self.graphs,
            "CompileCB()": self.compiled,
            "opt_func=fused(...)": self.fused,
            f"torch.set_num_threads({self.threads})": self.threads,
        }
        return ", ".join(way for way, is_on in ways.items() if is_on) or "the plain step"

    def callbacks(self, device: torch.device) -> list[Callback]:
        """New callbacks that do what these settings say."""
        cbs: list[Callback] = [DeviceCB(device, channels_last=True)] if self.channels_last else []
        cbs += [MixedPrecision(dtype=getattr(torch, self.precision))] if self.precision else []
        cbs += [CompileCB()] if self.compiled else []
        return [*cbs, CudaGraphCB()] if self.graphs else cbs

    @contextmanager
    def applied(self, learn: Learner) -> Iterator[list[Callback]]:
        """Have a fit that has begun go on under these settings. Gives the callbacks that it has gained."""
        cbs = self.callbacks(device_of(learn.model))
        laid_out = (*learn.model.parameters(), *learn.model.buffers()) if self.channels_last else ()
        usual = [t for t in laid_out if t.ndim == 4 and t.is_contiguous()]
        # Where the user would have put them, so that the transforms after a DeviceCB get the new layout.
        place = next((i + 1 for i, cb in enumerate(learn.cbs) if isinstance(cb, DeviceCB)), 0)
        learn.cbs[place:place] = cbs
        try:
            run_cbs(cbs, "before_fit", learn)
            if self.channels_last:
                _lay_out_state(learn.opt)
            if self.fused:
                fuse_at_first_step(learn.opt)
            if learn.batches:
                run_cbs(cbs, "before_epoch", learn)
            with using_threads(self.threads):
                yield cbs
        finally:
            learn.cbs[:] = [cb for cb in learn.cbs if all(cb is not own for own in cbs)]
            run_cbs(cbs, "cleanup_fit", learn)
            if self.channels_last:  # the user did not ask for it, and `view` and safetensors refuse such weights
                for tensor in usual:
                    tensor.data = tensor.data.contiguous()
                _lay_out_state(learn.opt)


def _lay_out_state(opt: Any) -> None:
    """Lay each state out like its parameter, as fused kernels need."""
    if getattr(opt, "state", None):
        load_optimizer(opt, opt.state_dict())
