"""The training loop. Everything else is a callback."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn, optim

from miniai.callback import (
    Callback,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelStepException,
    Order,
    run_cbs,
    scope,
    with_cbs,
)
from miniai.callbacks.device import DeviceCB
from miniai.callbacks.metrics import MetricsCB
from miniai.callbacks.progress import ProgressCB
from miniai.callbacks.train import SingleBatchCB, TrainCB, default_loss, stated_n_inp
from miniai.dispatch import Dispatch, stock
from miniai.errors import short_tracebacks
from miniai.errors.checks import as_callbacks, check_fit, check_optimizer_follows
from miniai.errors.explain import explaining
from miniai.gradients import trained_parameters
from miniai.lazy import Elsewhere, loaded_on_use
from miniai.record import MAX_KEPT_BYTES, LastFit, Record, host_weights
from miniai.state import keeping_modes
from miniai.state.position import Stream
from miniai.state.trained import is_trained, note_trained
from miniai.tensors import ModelParameters, count_samples, to_cpu
from miniai.weighing import Weighing
from miniai.world import World

__all__ = [
    "Callback",
    "CancelBatchException",
    "CancelEpochException",
    "CancelFitException",
    "CancelStepException",
    "DeviceCB",
    "LRFinderCB",  # noqa: F822
    "Learner",
    "MetricsCB",
    "MomentumLearner",
    "Order",
    "ProgressCB",
    "SingleBatchCB",
    "TrainCB",
    "TrainLearner",
    "run_cbs",
    "to_cpu",
    "with_cbs",
]
# Programs written for the course's library import these from here.
__getattr__ = loaded_on_use(
    __name__,
    LRFinderCB="miniai.probes",
    Mean="torcheval.metrics",
    master_bar="fastprogress",
    progress_bar="fastprogress",
)

DEFAULT_LR = 0.1


class Learner:
    """Trains `model` on `dls.train` and validates it on `dls.valid`, firing events for the callbacks `cbs`.

    Each fit makes a new optimizer with `opt_func(params, lr)`; with `opt_func=None` it keeps `learn.opt`. With no
    `loss_func`, the loss is the one that the model returns, or else the mean squared error.
    All state is in plain attributes, which callbacks read and may replace.
    """

    # Of the fit.
    opt: Any = None
    n_epochs: int
    epochs: Iterable[int]
    passes: list[bool]  # the passes of each epoch, as values of `training`
    n_steps = 0  # optimizer steps so far
    n_inp = 1  # how many items of a batch go to the model; `TrainCB(n_inp=...)` sets it
    batches_per_step = 1  # more than 1 while gradients are accumulated
    stand_ins: Mapping[bool, Any] = {}  # by `training`, loaders that a probe or `steps_per_epoch` has set over `dls`
    record: Record  # the losses, and what `log` was given
    last_fit: LastFit | None = None  # how the latest fit that trained began, for `diagnose`
    metrics: MetricsCB
    world = World()
    fitting = probing = False

    # Of the pass.
    epoch = 0
    training = False  # which pass this is, whatever the model's mode
    dl: Any
    batches: Iterable[tuple[int, Any]] = ()  # the (iter, batch) pairs still to come

    # Of the batch.
    iter: int
    batch: Any
    preds: Any
    loss: Tensor
    loss_kind: str | None = None  # the loss function of torch's that `loss` came from, such as "cross_entropy"
    loss_scale: Tensor | None = None  # what gradients are multiplied by during backward, if anything
    accumulating = False  # whether this batch only adds to the gradients
    _divisor: Any = None  # what `batch_weight` was set to, or found to be

    def __init__(
        self,
        model: nn.Module,
        dls: Any = (0,),
        loss_func: Callable[..., Any] = default_loss,
        lr: float | None = DEFAULT_LR,
        cbs: Any = None,
        opt_func: Callable[..., Any] | None = optim.SGD,
    ) -> None:
        self.model, self.dls, self.loss_func, self.lr, self.opt_func = model, dls, loss_func, lr, opt_func
        self.cbs = as_callbacks(cbs)
        self.record, self._weighing = Record(), Weighing()
        self._dispatch = Dispatch(())

    @short_tracebacks
    def fit(
        self,
        n_epochs: int = 1,
        train: bool = True,
        valid: bool = True,
        cbs: Any = None,
        lr: float | None = None,
        steps_per_epoch: int | None = None,
    ) -> None:
        """Run `n_epochs` of a training and a validation pass. `cbs` are for this fit, and `lr` for its optimizer.

        With `steps_per_epoch`, a training pass is that many optimizer steps. The loader is then read on from pass to
        pass, and started again if it ends.
        """
        check_fit(self, n_epochs, train, valid, steps_per_epoch)
        self.n_epochs, self.epochs, self.epoch, self.n_steps = n_epochs, range(n_epochs), 0, 0
        self.passes = [True] * bool(train) + [False] * bool(valid and self.loader(training=False) is not None)
        self._make_optimizer(lr)
        self.world, self.record, self._weighing = World(), Record(), Weighing()
        vars(self).pop("loss", None)  # an earlier fit's
        model, opt, cbs = self.model, self.opt, as_callbacks(cbs)
        with self._fitting(cbs, steps_per_epoch), scope(self, "fit"), self.around("fit"):
            self.callback("before_fit")
            check_optimizer_follows(self, model, opt)
            self._note_start(cbs, lr)
            for self.epoch in self.epochs:
                for training in self.passes:
                    self.one_epoch(training)
            self.callback("after_fit")

    def one_epoch(self, training: bool) -> None:
        """Run one training or validation pass. A callback may call this inside another pass, which then goes on."""
        with self._passing(training), scope(self, "epoch"), self.around("epoch"):
            self.callback("before_epoch")
            with self.around("batches"):
                for self.iter, self.batch in self.batches:
                    self.one_batch()
            self.record.end_pass(self)
            self.callback("after_epoch")

    def one_batch(self) -> None:
        """Train or validate on `batch`."""
        self._divisor = None
        with scope(self, "batch"), explaining(self), self.around("batch"):
            self.callback("before_batch")
            with self.around("compute"):
                replay = self._current().owners["forward_backward"]  # a CUDA graph's, if there is one
                replay(self) if replay else self.forward_backward()
            if self.training and not self.accumulating:
                self.update()
            self.record.add_batch(self)
            self.callback("after_batch")

    def forward_backward(self) -> None:
        """The part of a batch that works out the loss and the gradients."""
        with self.around("forward"):
            with self._weighing.of_model(self):
                self.predict()
            self.callback("after_predict")
            with self._weighing.of_loss(self):  # sees what the loss divides by, for `batch_weight`
                self.get_loss()
            self.callback("after_loss")
        if self.training:
            with self.around("backward"):
                self.backward()

    def update(self) -> None:
        """The part of a batch that applies the gradients. Accumulation puts it off until it has enough of them."""
        with suppress(CancelStepException), self.around("update"):
            self.callback("after_backward")
            with self.around("step"):
                self.step()
            self.n_steps += 1
            self.callback("after_step")
            self.zero_grad()

    # The five steps. A subclass overrides them; left alone, each goes to the callback that owns it, or to `TrainCB`'s.

    @stock
    def predict(self, *data: Any) -> None:
        """Set `preds`. To get predictions for data of your own, call `infer`."""
        if data:
            raise TypeError("`predict` is a step of the training loop. For predictions, call learn.infer(data).")
        self._owner("predict")(self)

    @stock
    def get_loss(self) -> None:
        """Set `loss`."""
        self._owner("get_loss")(self)

    @stock
    def backward(self) -> None:
        """Add the gradients of `loss` to the parameters."""
        self._owner("backward")(self)

    @stock
    def step(self) -> None:
        """Change the weights."""
        self._owner("step")(self)

    @stock
    def zero_grad(self) -> None:
        """Forget the gradients."""
        self._owner("zero_grad")(self)

    # What callbacks call and read.

    def callback(self, name: str) -> None:
        """Fire the event `name`."""
        self._current().fire(name, self)

    def around(self, region: str) -> AbstractContextManager[Any]:
        """A context that enters each callback's `around_` method for `region`."""
        return self._current().around(region, self)

    def log(self, name: str, value: Any, weight: Any = None) -> None:
        """Make the mean of `value` over this pass a column of its row. It counts by `weight`, else by samples."""
        self.record.log(self, name, value, weight)

    def loader(self, training: bool) -> Any:
        """What a training or a validation pass reads, or None."""
        return self.stand_ins.get(training, getattr(self.dls, "train" if training else "valid", None))

    @property
    def n_samples(self) -> int:
        """The number of samples in `batch`: the target's length, else the first input's."""
        return count_samples(self.batch, self.n_inp)

    @property
    def batch_weight(self) -> Any:
        """What this batch counts for in the pass's loss, in accumulation and among processes: its loss's divisor.

        It is measured while the loss is taken, and is `n_samples` where that shows nothing. Set it on each batch to
        say otherwise, or to "sum" for a loss that divides by nothing. A batch that only fills in weighs 0.
        """
        weight = 1 if self.loss_is_sum else self.n_samples if self._divisor is None else self._divisor
        return weight * 0 if self.world.filling_in else weight

    @batch_weight.setter
    def batch_weight(self, weight: float | Tensor | Literal["sum"]) -> None:
        self._divisor = weight.detach() if isinstance(weight, Tensor) else weight

    @property
    def loss_is_sum(self) -> bool:
        """Whether the losses of batches are to be added up rather than averaged."""
        return isinstance(self._divisor, str)

    # Functions of a learner that live elsewhere.
    save = Elsewhere("miniai.checkpoint")
    load = Elsewhere("miniai.checkpoint")
    validate = Elsewhere("miniai.probes")
    infer = Elsewhere("miniai.probes")
    export = Elsewhere("miniai.export")
    lr_find = Elsewhere("miniai.probes")
    profile = Elsewhere("miniai.speed")
    summary = Elsewhere("miniai.probes")
    show_image_batch = Elsewhere("miniai.probes")
    capture_preds = Elsewhere("miniai.probes")
    tta = Elsewhere("miniai.probes")
    confusion_matrix = Elsewhere("miniai.probes")
    show_mistakes = Elsewhere("miniai.probes")
    diagnose = Elsewhere("miniai.diagnosis")

    # Setting up and tidying up.

    def _make_optimizer(self, lr: float | None) -> None:
        if self.opt_func is not None and (True in self.passes or any(True for _ in self.model.parameters())):
            lr = next(rate for rate in (lr, self.lr, DEFAULT_LR) if rate is not None)
            self.opt = self.opt_func(ModelParameters(self.model), lr)
        elif lr is not None and self.opt is not None:
            for group in self.opt.param_groups:
                group["lr"] = lr

    def _note_start(self, cbs: list[Any], lr: float | None) -> None:
        if True in self.passes and not self.probing:
            self.last_fit = None  # so that there are never two copies
            weights = host_weights(self.model, MAX_KEPT_BYTES)
            self.last_fit = LastFit(self.record, id(self.model), cbs, lr, is_trained(self.model), weights)

    @contextmanager
    def _fitting(self, cbs: list[Any], steps_per_epoch: int | None) -> Iterator[None]:
        """Attach a fit's own callbacks, and leave neither them nor any gradient behind."""
        self.cbs[:] = as_callbacks(self.cbs)
        extra = [cb for cb in cbs if all(cb is not own for own in self.cbs)]
        stand_ins = self.stand_ins
        try:
            self.cbs.extend(extra)
            self.fitting, self.batches_per_step = True, 1
            if steps_per_epoch and True in self.passes:
                self.stand_ins = {**stand_ins, True: Stream(self, steps_per_epoch)}
            self._look_up()
            self._forget_gradients()
            yield
        finally:
            self.fitting, self.stand_ins, self._dispatch = False, stand_ins, Dispatch(())
            self.cbs[:] = [cb for cb in self.cbs if all(cb is not passed for passed in extra)]
            self._forget_gradients()
            if self.n_steps and not self.probing:
                note_trained(self.model)

    def _forget_gradients(self) -> None:
        if True in self.passes:
            self.model.zero_grad()

    @contextmanager
    def _passing(self, training: bool) -> Iterator[None]:
        """Set the loader and the modes of a pass."""
        with self._keeping_outer_pass(), closing(self._read()) as batches:  # closing stops the loader's workers
            self.training, self.dl, self.batches = training, self.loader(training), batches
            self.model.train(training)
            self.record.start_pass()
            self._look_up()
            try:
                with torch.set_grad_enabled(training):
                    yield
            finally:
                self.batches = ()

    @contextmanager
    def _keeping_outer_pass(self) -> Iterator[None]:
        """If a pass is running already, let it find everything as it was."""
        if not self.batches:
            yield
            return
        names = ("training", "dl", "batches", "iter", "batch", "preds", "loss", "_divisor")
        outer = {name: getattr(self, name, None) for name in names}
        try:
            with keeping_modes(self.model), self.record.keeping_pass():
                yield
        finally:
            vars(self).update(outer)

    def _read(self) -> Generator[tuple[int, Any], None, None]:
        item = None
        for item in enumerate(self.dl):
            yield item
        if item is None:
            raise ValueError(
                f"The {'training' if self.training else 'validation'} loader gave no batches in epoch {self.epoch + 1}."
                " Check that it holds data. A generator can be read only once: pass a DataLoader or a list."
            )

    def _owner(self, step: str) -> Callable[[Learner], None]:
        return self._current().owners[step] or getattr(_STOCK, step)

    def _current(self) -> Dispatch:
        return self._dispatch if self._dispatch.cbs == self.cbs else self._look_up()

    def _look_up(self) -> Dispatch:
        self._dispatch, self.n_inp = Dispatch(self.cbs, self), stated_n_inp(self.cbs)
        return self._dispatch


_STOCK = TrainCB()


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
