"""The training loop. Everything else is a callback."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn, optim

from miniai import probes
from miniai.callback import (
    STEPS,
    Callback,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    Dispatch,
    Run,
    World,
    as_callbacks,
    run_cbs,
    stock,
    with_cbs,
)
from miniai.callbacks import snapshots
from miniai.callbacks.device import DeviceCB
from miniai.callbacks.grads import trained_parameters
from miniai.callbacks.metrics import MetricsCB
from miniai.callbacks.progress import ProgressCB
from miniai.callbacks.train import SingleBatchCB, TrainCB, stated_n_inp
from miniai.probes import LRFinderCB
from miniai.state import keeping_modes, mark_trained, shadow
from miniai.tensors import ModelParameters, count_samples, to_cpu

__all__ = [
    "Callback",
    "CancelBatchException",
    "CancelEpochException",
    "CancelFitException",
    "DeviceCB",
    "LRFinderCB",
    "Learner",
    "MetricsCB",
    "MomentumLearner",
    "ProgressCB",
    "SingleBatchCB",
    "TrainCB",
    "TrainLearner",
    "run_cbs",
    "to_cpu",
    "with_cbs",
]

DEFAULT_LR = 0.1
PASS_STATE = ("training", "dl", "iter", "batch", "preds", "loss")
_STOCK = TrainCB()


class Learner:
    """Trains `model` on `dls.train` and validates it on `dls.valid`, firing events for the callbacks `cbs`.

    Each fit makes a new optimizer with `opt_func(params, lr)`; with `opt_func=None` it keeps `learn.opt`.
    All state is in plain attributes, which callbacks read and may replace.
    """

    opt: Any = None
    n_epochs: int
    epochs: Iterable[int]
    passes: list[bool]  # the passes of each epoch, as values of `training`
    epoch = 0
    training = False  # which pass this is, whatever the model's mode
    dl: Any
    batches: Iterable[tuple[int, Any]] = ()  # the (iter, batch) pairs still to come in this pass
    iter: int
    batch: Any
    preds: Any
    loss: Tensor
    metrics: MetricsCB
    n_inp = 1  # how many items of a batch go to the model; `TrainCB(n_inp=...)` sets it
    n_steps = 0  # optimizer steps in this fit
    accumulating = False  # whether this batch only adds to the gradients
    loss_scale: Tensor | None = None  # what gradients are multiplied by during backward, if anything
    probing = False
    world = World()

    def __init__(
        self,
        model: nn.Module,
        dls: Any = (0,),
        loss_func: Callable[..., Any] = F.mse_loss,
        lr: float | None = DEFAULT_LR,
        cbs: Any = None,
        opt_func: Callable[..., Any] | None = optim.SGD,
    ) -> None:
        self.model, self.dls, self.loss_func, self.lr, self.opt_func = model, dls, loss_func, lr, opt_func
        self.cbs = as_callbacks(cbs)
        self._dispatch = Dispatch(())

    def fit(
        self, n_epochs: int = 1, train: bool = True, valid: bool = True, cbs: Any = None, lr: float | None = None
    ) -> None:
        """Run `n_epochs` of a training and a validation pass. `cbs` are for this fit, and `lr` for its optimizer."""
        if not hasattr(self.dls, "train" if train else "valid"):
            raise TypeError(f"`dls` is a {type(self.dls).__name__}, with no loaders. Pass DataLoaders(train, valid).")
        if self.opt_func is not None:
            lr = next(rate for rate in (lr, self.lr, DEFAULT_LR) if rate is not None)
            self.opt = self.opt_func(ModelParameters(self.model), lr)
        elif train and self.opt is None:
            raise ValueError("With opt_func=None the Learner keeps `learn.opt`, but there is none. Set it first.")
        elif lr is not None:
            for group in self.opt.param_groups:
                group["lr"] = lr
        self.n_epochs, self.epochs, self.epoch, self.n_steps = n_epochs, range(n_epochs), 0, 0
        self.world = World()
        self.passes = [True] * bool(train) + [False] * bool(valid and getattr(self.dls, "valid", None) is not None)
        self.cbs[:] = as_callbacks(self.cbs)
        extra = [cb for cb in as_callbacks(cbs) if all(cb is not own for own in self.cbs)]
        self.cbs.extend(extra)
        try:
            self._look_up()
            self._forget_gradients(train)
            self._fit(self.model, self.opt)
        finally:
            self.cbs[:] = [cb for cb in self.cbs if all(cb is not passed for passed in extra)]
            self._dispatch = Dispatch(())
            self._forget_gradients(train)

    @with_cbs("fit")
    def _fit(self, model: nn.Module, opt: Any) -> None:
        replaced = self.model is not model and set(model.parameters()).isdisjoint(self.model.parameters())
        if replaced and self.opt is opt and True in self.passes:
            raise ValueError(
                "A callback replaced `learn.model`, which cannot train unless it replaces `learn.opt` too."
            )
        for self.epoch in self.epochs:
            for training in self.passes:
                self.one_epoch(training)

    def one_epoch(self, training: bool) -> None:
        """Run one training or validation pass. A callback may call this inside another pass, which then goes on."""
        with ExitStack() as stack:
            if self.batches:
                for name in PASS_STATE:
                    shadow(stack, self, name, getattr(self, name, None))
                stack.enter_context(keeping_modes(self.model))
            self.training, self.dl = training, self.dls.train if training else self.dls.valid
            shadow(stack, self, "batches", stack.enter_context(closing(self._read())))  # closing stops the workers
            self.model.train(training)
            self._look_up()
            with torch.set_grad_enabled(training):
                self._one_epoch()

    @with_cbs("epoch")
    def _one_epoch(self) -> None:
        self.around("batches", self._all_batches)

    def _read(self) -> Generator[tuple[int, Any], None, None]:
        item = None
        for item in enumerate(self.dl):
            yield item
        if item is None:
            raise ValueError(
                f"The {'training' if self.training else 'validation'} loader gave no batches in epoch {self.epoch}. "
                "Check that it holds data. A generator can be read only once: pass a DataLoader or a list."
            )

    def _all_batches(self) -> None:
        for self.iter, self.batch in self.batches:
            self._one_batch()

    @with_cbs("batch")
    def _one_batch(self) -> None:
        self.around("compute", self._compute)
        if self.training and not self.accumulating:
            self.update()

    def _compute(self) -> None:
        self.around("forward", self._forward)
        if self.training:
            self.around("backward", self.backward)

    def _forward(self) -> None:
        self.predict()
        self.callback("after_predict")
        self.get_loss()
        self.callback("after_loss")

    def update(self) -> None:
        """Apply the gradients: `after_backward`, `step`, `after_step`, `zero_grad`."""
        self.around("update", self._update)

    def _update(self) -> None:
        self.callback("after_backward")
        self.around("step", self.step)
        if not self.n_steps:
            mark_trained(self.model)
        self.n_steps += 1
        self.callback("after_step")
        self.zero_grad()

    # The five steps. A subclass overrides them; left alone, each goes to the callback that owns it.

    @stock
    def predict(self) -> None:
        """Set `preds`."""
        self._delegate("predict")

    @stock
    def get_loss(self) -> None:
        """Set `loss`."""
        self._delegate("get_loss")

    @stock
    def backward(self) -> None:
        """Add the gradients of `loss` to the parameters."""
        self._delegate("backward")

    @stock
    def step(self) -> None:
        """Change the weights."""
        self._delegate("step")

    @stock
    def zero_grad(self) -> None:
        """Forget the gradients."""
        self._delegate("zero_grad")

    def _delegate(self, step: str) -> None:
        (self._current().override(step, self) or getattr(_STOCK, step))(self)

    def callback(self, name: str) -> None:
        """Fire the event `name`."""
        self._current().fire(name, self)

    def around(self, region: str, run: Run) -> None:
        """Call `run` inside the callbacks' `around_` methods for `region`."""
        self._current().around(region, self, run)

    def _current(self) -> Dispatch:
        return self._dispatch if self._dispatch.cbs == self.cbs else self._look_up()

    def _look_up(self) -> Dispatch:
        self._dispatch = Dispatch(self.cbs)
        self.n_inp = stated_n_inp(self.cbs)
        for step in STEPS:
            self._dispatch.override(step, self)  # refuses two owners now, not in mid-batch
        return self._dispatch

    def _forget_gradients(self, train: bool) -> None:
        if train:
            self.model.zero_grad()

    @property
    def n_samples(self) -> int:
        """The number of samples in `batch`: the target's length, else the first input's."""
        return count_samples(self.batch, self.n_inp)

    # Functions of a learner that live elsewhere.
    save = snapshots.save
    load = snapshots.load
    lr_find = probes.lr_find
    summary = probes.summary
    show_image_batch = probes.show_image_batch
    capture_preds = probes.capture_preds
    tta = probes.tta
    confusion_matrix = probes.confusion_matrix
    show_mistakes = probes.show_mistakes


class TrainLearner(Learner):
    """A Learner to subclass: override `predict`, `get_loss`, `backward`, `step` or `zero_grad`."""


class MomentumLearner(TrainLearner):
    """Momentum with no optimizer state: `zero_grad` multiplies the gradients by `mom` instead of dropping them."""

    def __init__(
        self,
        model: nn.Module,
        dls: Any,
        loss_func: Callable[..., Any],
        lr: float | None = None,
        cbs: Any = None,
        opt_func: Callable[..., Any] | None = optim.SGD,
        mom: float = 0.85,
    ) -> None:
        super().__init__(model, dls, loss_func, lr, cbs, opt_func)
        self.mom = mom

    def zero_grad(self) -> None:
        """Keep `mom` of each gradient."""
        kept = []
        for parameter in trained_parameters(self):
            if not parameter.requires_grad:
                parameter.grad = None
            elif parameter.grad is not None:
                kept.append(parameter.grad)
        if kept:
            torch._foreach_mul_(kept, self.mom)
