"""Bars, a table of metrics and a live loss plot. The drawing is in `miniai.displays`."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

from miniai.callback import Around, Callback, CancelFitException, Order
from miniai.callbacks.metrics import MetricsCB, attached_metrics, format_value
from miniai.callbacks.monitor import EarlyStopCB, SaveBestCB
from miniai.displays import FitDisplay
from miniai.record import Record, Row, ended_at_nan, trouble
from miniai.state import shadow
from miniai.world import say

if TYPE_CHECKING:
    from miniai.learner import Learner


class ProgressCB(Callback):
    """Show a table with a row for each epoch and, in Jupyter or a terminal, bars with the time that the fit has left.

    The best epoch is marked: that of a `SaveBestCB` or an `EarlyStopCB`, else that of the lowest validation loss.
    `plot=True` adds a live loss plot in Jupyter. `losses` has the loss of each training batch of the latest fit, and
    `val_losses` the mean loss of each validation pass. With `hint`, a fit that diverges or learns nothing ends with a
    line that points to `learn.diagnose()`.
    """

    order = Order.LATE
    in_probes = False
    plot, hint = False, True
    _record = Record()
    _display: FitDisplay | None = None  # only during a fit, and on the main process

    def __init__(self, plot: bool = False, hint: bool = True) -> None:
        self.plot, self.hint = plot, hint

    def __getattr__(self, name: str) -> Any:
        # Not properties, as subclasses assign lists of their own to these names.
        if name == "losses":
            return list(self._record.losses)
        if name == "val_losses":
            return [row["loss"] for row in self._record.passes if row["train"] == "eval"]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def around_fit(self, learn: Learner) -> Around:
        self._record, metrics = learn.record, attached_metrics(learn)
        monitor = next((cb for kind in (SaveBestCB, EarlyStopCB) for cb in learn.cbs if isinstance(cb, kind)), None)

        def history() -> list[Row]:
            return metrics.history if metrics else learn.record.passes

        self._display = display = FitDisplay(learn, history, monitor, self.plot) if learn.world.is_main else None
        if display and metrics:
            display.table.widths = {name: {} for name in metrics.as_given}
        is_first_fit = not (learn.last_fit and learn.last_fit.is_of(learn.model))
        has_ended = False  # rather than failed, or been interrupted
        try:
            yield
            has_ended = True
        except CancelFitException:
            has_ended = True
            raise
        finally:
            self._display = None
            if display:
                display.close()
            if has_ended and self.hint:
                _point_to_diagnosis(learn, is_first_fit)

    def around_epoch(self, learn: Learner) -> Around:
        # The metrics give their row to `_log`. Ours pass it on to `show`; any other class has only `_log` to set.
        metrics: Any = attached_metrics(learn) or getattr(learn, "metrics", None)
        has_rows = any(cb is metrics for cb in learn.cbs) and hasattr(metrics, "_log")
        with self._display.passing() if self._display else nullcontext(), ExitStack() as stack:
            if has_rows:
                shadow(stack, metrics, "show" if isinstance(metrics, MetricsCB) else "_log", self._log)
            try:
                yield
            finally:
                if not has_rows and (row := learn.record.row):
                    self._log(row | {name: format_value(mean) for name, mean in learn.record.means().items()})

    def _log(self, row: Row) -> None:
        if self._display:
            self._display.add_row(row)

    def around_batches(self, learn: Learner) -> Around:
        with self._display.reading() if self._display else nullcontext():
            yield

    def after_batch(self, learn: Learner) -> None:
        if self._display:
            self._display.batch_done()


def _point_to_diagnosis(learn: Learner, is_first_fit: bool) -> None:
    found = trouble(learn.record)
    if found == "diverged" or ended_at_nan(learn):
        say(learn, "The training loss diverged. `learn.diagnose()` looks for the cause.")
    elif found and is_first_fit:  # a later one may have nothing left to learn
        say(learn, "The training loss did not fall. `learn.diagnose()` looks for the cause.")
