"""Callbacks that watch a run's numbers and act on them."""

from __future__ import annotations

import math
import re
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from miniai.callback import Callback, CancelFitException, FitFinished, Run, say
from miniai.callbacks import snapshots
from miniai.callbacks.files import move_aside
from miniai.callbacks.metrics import Row, RowReader
from miniai.tensors import own_copy, to_device

if TYPE_CHECKING:
    from miniai.learner import Learner

Mode = Literal["min", "max"]
_WORDS: dict[Mode, str] = {
    "min": r"loss|err|perplexity|nll|(?<![a-z])(r?mse|mae|mape)(?![a-z])",
    "max": r"acc|f1|auc|auroc|auprc|precision|recall|r2|iou|dice|bleu|psnr",
}


class _Monitor(RowReader):
    """Follows one metric from epoch to epoch: on the validation pass, or on the training pass if there is none."""

    def __init__(self, metric: str, mode: Mode | None, min_delta: float = 0.0) -> None:
        if mode not in (None, *_WORDS):
            raise ValueError(f"{type(self).__name__}(mode={mode!r}): the mode is 'min', 'max' or None.")
        self.metric, self.mode, self.min_delta = metric, mode, min_delta
        self.best: float | None = None
        self.best_epoch: int | None = None

    def before_fit(self, learn: Learner) -> None:
        self.best = self.best_epoch = None
        super().before_fit(learn)
        metrics = self._metrics.all_metrics
        if self.metric not in metrics:
            raise ValueError(f"{type(self).__name__}: there is no metric {self.metric!r}. Choose from {list(metrics)}.")
        name = f"{self.metric} {type(metrics[self.metric]).__name__}".lower()
        mode = self.mode or next((mode for mode, words in _WORDS.items() if re.search(words, name)), None)
        if mode is None:
            raise ValueError(
                f"{type(self).__name__} cannot tell if more {self.metric!r} is better. Pass mode='max' or 'min'."
            )
        self._sign = 1 if mode == "max" else -1

    def _is_scored(self, learn: Learner) -> bool:
        return learn.training == learn.passes[-1]

    def _improved(self, row: Row) -> bool:
        value = row[self.metric]
        if not isinstance(value, float):
            raise ValueError(f"{type(self).__name__} needs one number, but {self.metric!r} has several. Average them.")
        if not math.isfinite(value) or (self.best is not None and self._sign * (value - self.best) <= self.min_delta):
            return False
        self.best, self.best_epoch = value, row["epoch"]
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"metric": self.metric, "best": self.best, "best_epoch": self.best_epoch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] != self.metric:
            raise ValueError(
                f"{type(self).__name__} watched {state['metric']!r} in the saved run. Resume with the same."
            )
        self.best, self.best_epoch = state["best"], state["best_epoch"]


class EarlyStopCB(_Monitor):
    """End the fit once `metric` has not improved by more than `min_delta` for `patience` epochs.

    `mode` is "min" or "max"; by default it follows from the metric's name. Afterwards see `stopped` and `best`.
    """

    order = 60

    def __init__(
        self, metric: str = "loss", patience: int = 3, min_delta: float = 0.0, mode: Mode | None = None
    ) -> None:
        super().__init__(metric, mode, min_delta)
        self.patience, self.stopped = patience, False

    def before_fit(self, learn: Learner) -> None:
        super().before_fit(learn)
        self.stopped = False

    def _on_row(self, learn: Learner, row: Row) -> None:
        if self._is_scored(learn) and not self._improved(row):
            self.stopped = learn.epoch - (-1 if self.best_epoch is None else self.best_epoch) >= self.patience

    def around_epoch(self, learn: Learner, run: Run) -> None:
        super().around_epoch(learn, run)
        if self.stopped:
            say(learn, f"Stopped early after epoch {learn.epoch}: {self.metric} was best in epoch {self.best_epoch}.")
            raise FitFinished

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"stopped": self.stopped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.stopped = state["stopped"]


class SaveBestCB(_Monitor):
    """Keep the weights of the epoch with the best `metric`, and leave them in the model when the fit ends.

    With `path` they are also written there, for `learn.load`; a file of an earlier fit is renamed, not replaced.
    `restore=False` leaves the last weights in the model. Afterwards see `best`, `best_epoch` and `weights`.
    """

    order = 50

    def __init__(
        self,
        path: str | PathLike[str] | None = None,
        metric: str = "loss",
        mode: Mode | None = None,
        restore: bool = True,
    ) -> None:
        super().__init__(metric, mode)
        self.path, self.restore = None if path is None else Path(path).expanduser(), restore
        self.weights: dict[str, Any] | None = None
        self._to_restore = False

    def before_fit(self, learn: Learner) -> None:
        super().before_fit(learn)
        self.weights, self._to_restore = None, self.restore

    def _on_row(self, learn: Learner, row: Row) -> None:
        if not (self._is_scored(learn) and snapshots.is_finite(learn.model) and self._improved(row)):
            return

        def keep(snapshot: snapshots.Snapshot) -> None:
            if self.path and learn.world.is_main:
                if self.weights is None and self.path.is_file():
                    say(learn, f"The earlier {self.path} is now {move_aside(self.path)}.")
                snapshots.write(snapshot, self.path)
            self.weights = own_copy(to_device(snapshot["model"], "cpu"))

        snapshots.take(learn, keep, optimizer=False)

    def after_fit(self, learn: Learner) -> None:
        if self._to_restore and self.weights is not None:
            learn.model.load_state_dict(self.weights)
        self._to_restore = False

    cleanup_fit = after_fit

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"weights": self.weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.weights = state["weights"]


class _NotFinite(CancelFitException):
    """Carries the reason to every process."""


class StopOnNaNCB(Callback):
    """End the fit when the loss is NaN or infinite, setting `stopped`.

    On the CPU that is before the batch can change the weights. On a GPU, which is not waited for, it is a few
    batches later, and at the end of the pass at the latest.
    """

    order = -120
    in_probes = False

    def __init__(self) -> None:
        self.stopped = False

    def around_fit(self, learn: Learner, run: Run) -> None:
        self.stopped = False
        try:
            run()
        except _NotFinite as reason:
            self.stopped = True
            say(learn, f"Stopped: the loss was not finite {reason}. Lower the rate, or see ActivationStats.diagnose().")
            raise

    def around_batches(self, learn: Learner, run: Run) -> None:
        self._first_bad: Tensor | None = None  # on the device: 0, or the number of that batch from 1
        run()
        if self._first_bad is not None:
            self._check(learn, self._first_bad)

    def around_compute(self, learn: Learner, run: Run) -> None:
        run()
        loss = learn.loss.detach()
        if loss.is_cpu:
            if not math.isfinite(loss if loss.ndim == 0 else loss.sum()):
                self._check(learn, learn.iter + 1)
            return
        if self._first_bad is None:
            self._first_bad = torch.zeros((), dtype=torch.int64, device=loss.device)
            self._on_host = torch.zeros((), dtype=torch.int64, pin_memory=loss.is_cuda)
        self._first_bad.masked_fill_((self._first_bad == 0) & ~loss.isfinite().all(), learn.iter + 1)
        if loss.is_cuda:  # the copy arrives when it does; until then the host reads an older value
            self._check(learn, self._on_host.copy_(self._first_bad, non_blocking=True))

    def _check(self, learn: Learner, first_bad: Tensor | int) -> None:
        if number := int(first_bad):
            kind = "training" if learn.training else "validation"
            raise _NotFinite(f"at {kind} batch {number - 1} of epoch {learn.epoch}")
