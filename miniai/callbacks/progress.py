"""Bars, a table of metrics and a live loss plot."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch

from miniai.callback import Callback, Run, World
from miniai.callbacks.displays import Display, choose_display, clock
from miniai.callbacks.meters import LossList, Mean
from miniai.callbacks.metrics import MetricsCB, attached_metrics, format_value, pass_name
from miniai.state import shadow
from miniai.tensors import length_hint

if TYPE_CHECKING:
    from miniai.learner import Learner


class ProgressCB(Callback):
    """Show progress: bars and a table in Jupyter, bars in a terminal, plain lines in a pipe or file.

    `plot=True` adds a live loss plot in Jupyter. `losses` has the loss of each training batch of the latest fit, and
    `val_losses` the mean loss of each validation pass.
    """

    order = 1
    in_probes = False
    optional_state = True

    def __init__(self, plot: bool = False) -> None:
        self.plot = plot
        self._start(World())

    def _start(self, world: World) -> None:
        self.losses = []
        self.val_losses: list[float] = []
        self._val_steps: list[int] = []
        self._pass_loss, self._pass_began = Mean(), 0.0
        self._world = world
        self._display: Display | None = None

    @property
    def losses(self) -> list[float]:
        """The loss of each training batch."""
        return self._losses.read()

    @losses.setter
    def losses(self, losses: list[float]) -> None:
        self._losses = LossList(losses)

    def around_fit(self, learn: Learner, run: Run) -> None:
        self._start(learn.world)
        self._display = choose_display(learn.n_epochs) if learn.world.is_main else None
        try:
            run()
        finally:
            if self._display:
                self._draw(final=True)
                self._display.close()
            self._display = None

    def before_fit(self, learn: Learner) -> None:
        """For subclasses to extend."""

    def before_epoch(self, learn: Learner) -> None:
        """For subclasses to extend."""

    def around_epoch(self, learn: Learner, run: Run) -> None:
        metrics = attached_metrics(learn)
        self._own_rows = metrics is None
        with ExitStack() as stack:
            # For this pass only, as a callback may run one pass inside another.
            shadow(stack, self, "_pass_loss", Mean())
            shadow(stack, self, "_pass_began", time.monotonic())
            if metrics and self._display and getattr(metrics._log, "only_prints", False):
                stack.callback(self._give_back_rows, metrics)  # rows that the user has not sent elsewhere
                vars(metrics)["_log"] = self._log
            run()

    def _give_back_rows(self, metrics: MetricsCB) -> None:
        if metrics._log == self._log:
            del vars(metrics)["_log"]

    def _log(self, row: dict[str, Any]) -> None:
        if self._display:
            self._display.add_row({**row, "time": clock(time.monotonic() - self._pass_began)})

    def around_batches(self, learn: Learner, run: Run) -> None:
        self._due = 0.0
        if self._display:
            length = length_hint(learn.dls.train if learn.training else learn.dls.valid)
            self._display.start_pass(learn.epoch, math.ceil(length / learn.world.size) if length else None)
        run()

    def after_batch(self, learn: Learner) -> None:
        if learn.training:
            self._losses.append(learn.loss)
        if self._own_rows or not learn.training:
            self._pass_loss.update(learn.loss, 0 if learn.world.filling_in else learn.n_samples)
        if self._display and self._display.has_bars and time.monotonic() >= self._due:
            loss = self.losses[-1] if learn.training else float(self._pass_loss.compute())
            self._display.update(learn.iter + 1, f"{pass_name(learn)} loss {loss:.3f}")
            self._draw()
            self._due = time.monotonic() + self._display.interval

    def after_epoch(self, learn: Learner) -> None:
        loss = self._pass_loss.over(self._world)
        steps = len(self.losses)
        if not learn.training:
            self.val_losses.append(loss)
            self._val_steps.append(steps)
        if self._own_rows:
            self._log({"loss": format_value(loss), "epoch": learn.epoch, "train": pass_name(learn)})

    def _draw(self, final: bool = False) -> None:
        if self.plot and self._display and self.losses:
            self._display.plot(self.losses, self._val_steps, self.val_losses, final)

    def state_dict(self) -> dict[str, Any]:
        return {
            "losses": torch.tensor(self.losses, dtype=torch.float64),
            "val_losses": self.val_losses,
            "val_steps": self._val_steps,
            "pass_sums": self._world.gather(self._pass_loss.tally()),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.losses = state["losses"].tolist()
        self.val_losses, self._val_steps = list(state["val_losses"]), list(state["val_steps"])
        if self._pass_began:
            self._pass_loss.total, self._pass_loss.weight = state["pass_sums"][self._world.rank]
