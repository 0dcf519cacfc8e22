"""Running a learner on chosen weights and batches, and leaving it as it was."""

from __future__ import annotations

import io
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TYPE_CHECKING, Any

import torch

from miniai.callback import Around, Callback, CancelBatchException, CancelFitException, Order
from miniai.callbacks.metrics import MetricsCB
from miniai.diagnosis.findings import CannotCheck
from miniai.init import LSUVCB
from miniai.parts import has_lazy_layers
from miniai.probes.probing import probing
from miniai.record import Weights, host_weights
from miniai.state import seed_generators, shadow
from miniai.tensors import own_copy

if TYPE_CHECKING:
    from miniai.learner import Learner

Edit = Callable[[Any], Any]  # from a batch as the model would get it, to another


class Bench:
    """Runs `learn` with `cbs` as all its callbacks, at the rate `lr`, training on `dl` if that is given.

    Every run is cancelled before its pass ends, so callbacks that save or stop early in `after_epoch` never act.
    """

    def __init__(self, learn: Learner, cbs: list[Any], lr: float | None, dl: Any) -> None:
        self.learn, self.cbs, self.lr, self.dl = learn, cbs, lr, dl

    def each_batch(
        self,
        look: Callable[[Learner], Any],
        batches: Any,
        weights: Weights,
        training: bool = True,
        seed: int = 0,
        cbs: Sequence[Any] = (),
    ) -> list[Any]:
        """What `look(learn)` gives for each batch, once the callbacks of that kind of pass have prepared it.

        The model has `weights` and is in evaluation mode. `batches=None` reads the loader, until one of `cbs` cancels.
        """
        looking = _Looking(look)
        with self._running({training: batches}, seed) as learn:
            learn.cbs = [cb for cb in learn.cbs if not isinstance(cb, LSUVCB)]
            learn.fit(1, training, not training, [*cbs, _Loading(weights), looking], self.lr)
        return looking.seen

    def train(
        self, weights: Weights, rates: Sequence[float], cbs: Sequence[Any], batches: Any = None
    ) -> tuple[Weights, list[float]]:
        """The weights and the losses that come of training from `weights`, on one batch at each of `rates`."""
        with self._running({True: batches}) as learn:
            stepping = _Stepping(rates)
            cbs = [_Loading(weights), *cbs, stepping]
            try:
                learn.fit(1, valid=False, cbs=cbs, lr=self.lr, steps_per_epoch=len(rates) + 1)
            except (ValueError, RuntimeError):  # some losses refuse a NaN
                if all(p.isfinite().all() for p in learn.model.parameters()):
                    raise
                learn.record.losses.append(math.nan)
            return host_weights(learn.model) or {}, learn.record.losses

    @contextmanager
    def _running(self, loaders: dict[bool, Any], seed: int = 0) -> Iterator[Learner]:
        learn = self.learn
        if has_lazy_layers(learn.model):
            raise CannotCheck("lazy layers have no weights yet (run `learn.summary()` first)")
        if loaders.get(True) is None:
            loaders = loaders | {True: self.dl}
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(redirect_stdout(io.StringIO()))
            if "torch._dynamo" in sys.modules:  # else nothing is compiled
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            shadow(stack, learn, "cbs", self.cbs)
            stack.enter_context(probing(learn, restore_rng=True, loaders=loaders))
            learn.cbs = [MetricsCB() if isinstance(cb, MetricsCB) else cb for cb in learn.cbs]
            seed_generators(seed)
            yield learn


@contextmanager
def state_on_host(learn: Learner) -> Iterator[None]:
    """Take the optimizer's state off the device, to make room for that of the trials. A running fit's must stay."""
    states = [] if learn.fitting else list(getattr(learn.opt, "state", {}).values())
    places = [(state, key) for state in states if isinstance(state, dict) for key in state]
    devices = [(state, key, t.device) for state, key in places if isinstance(t := state[key], torch.Tensor)]
    try:
        for state, key, _ in devices:
            state[key] = state[key].cpu()
        yield
    finally:
        for state, key, device in devices:
            state[key] = state[key].to(device)


class _Loading(Callback):
    """Gives the model `weights` after other callbacks have set it up, and each of them a copy of the batch."""

    order = Order.CHECKPOINT

    def __init__(self, weights: Weights) -> None:
        self.weights = weights

    def around_epoch(self, learn: Learner) -> Around:
        tensors = dict(learn.model.named_parameters()) | dict(learn.model.named_buffers())
        with torch.no_grad():
            for name, values in self.weights.items():
                if values is None:  # it was lazy
                    getattr(learn.model.get_submodule(name.rpartition(".")[0]), "reset_parameters", list)()
                elif name in tensors and tensors[name].shape == values.shape:
                    tensors[name].copy_(values)
        yield

    def before_batch(self, learn: Learner) -> None:
        learn.batch = own_copy(learn.batch)


class _Looking(Callback):
    order = Order.DATA - 1  # before samples are mixed

    def __init__(self, look: Callable[[Learner], Any]) -> None:
        self.look, self.seen = look, list[Any]()

    def around_batches(self, learn: Learner) -> Around:
        yield
        raise CancelFitException

    def around_compute(self, learn: Learner) -> Around:
        training, learn.training = learn.training, False
        try:
            learn.model.eval()
            with torch.no_grad():
                self.seen.append(self.look(learn))
        finally:
            learn.training = training
        raise CancelBatchException
        yield


class _Stepping(Callback):
    """Sets the rate of each batch, and ends the fit after the last or at a loss that is not finite."""

    order = Order.RESULTS  # after callbacks that replace the optimizer or set rates

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = rates

    def before_epoch(self, learn: Learner) -> None:
        self.groups = getattr(learn.opt, "param_groups", [])
        rates = [float(group.get("initial_lr", group.get("lr")) or 0) for group in self.groups]
        self.ratios = [rate / max(rates) if max(rates) else 1.0 for rate in rates]
        if learn.opt_func is None:
            getattr(learn.opt, "state", {}).clear()  # it is kept from fit to fit, and may be full of NaN

    def around_step(self, learn: Learner) -> Around:
        learn.lr = rate = self.rates[min(learn.iter, len(self.rates) - 1)]  # a step of the user's own may read it
        for group, ratio in zip(self.groups, self.ratios):
            group["lr"] = rate * ratio
        if not self.groups and hasattr(learn.opt, "lr"):  # an optimizer written by hand
            learn.opt.lr = rate
        yield

    def cleanup_batch(self, learn: Learner) -> None:
        last = learn.record.losses[-3:]
        if learn.iter + 1 >= len(self.rates) or (len(last) == 3 and not any(map(math.isfinite, last))):
            raise CancelFitException


class Remedy(Callback):
    """What a trial does differently: `prepare(learn)` before it, and `edit(batch)` before each forward pass."""

    order = Order.WEIGHTS - 1  # so that LSUV sees the edited batch

    def __init__(self, prepare: Callable[[Learner], Any] | None = None, edit: Edit | None = None) -> None:
        self.prepare, self.edit = prepare, edit

    def around_batches(self, learn: Learner) -> Around:
        if self.prepare:
            self.prepare(learn)
        yield

    def around_compute(self, learn: Learner) -> Around:
        if self.edit:
            learn.batch = self.edit(learn.batch)
        yield
