"""The loss and the metrics of each pass."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from miniai.callback import Callback, Run, World
from miniai.callbacks import meters
from miniai.state import shadow
from miniai.tensors import own_copy, split_batch, tensors_in, to_cpu

if TYPE_CHECKING:
    from miniai.learner import Learner

Row = dict[str, Any]

MAX_WAITING_BYTES = 32 << 20
MAX_WAITING_BATCHES = 2048
BATCHES_PER_EXCHANGE = 16


class MetricsCB(Callback):
    """Report the mean loss and each metric after every pass.

    A metric is an object with `update(preds, target)`, `compute()` and `reset()`, as in torcheval and torchmetrics,
    or a function `f(preds, target)`. A positional one is named by its class. `history` holds a row for each pass of
    the latest fit. Override `_log(row)`, or assign to it, to send the rows elsewhere.
    """

    optional_state = True

    def __init__(self, *ms: Any, **metrics: Any) -> None:
        for reserved in {"loss", "epoch", "train"} & set(metrics):
            raise ValueError(f"MetricsCB already has a column `{reserved}`. Give that metric another name.")
        for metric in ms:
            base = getattr(metric, "__name__", type(metric).__name__)
            names = (f"{base}_{n}" if n > 1 else base for n in range(1, len(ms) + len(metrics) + 2))
            metrics[next(name for name in names if name not in {*metrics, "loss", "epoch", "train"})] = metric
        self.metrics = {name: _as_metric(name, metric) for name, metric in metrics.items()}
        self.loss = meters.Mean()
        self.all_metrics = {**self.metrics, "loss": self.loss}
        self.history: list[Row] = []
        self._world = World()
        self._start_pass()

    def _log(self, row: Row) -> None:
        print(row, flush=True)

    _log.only_prints = True  # type: ignore[attr-defined]  # so ProgressCB may show the rows instead

    def for_probe(self) -> MetricsCB:
        """A silent twin, for callbacks that read `learn.metrics`."""
        twin = MetricsCB()
        for name, metric in self.metrics.items():
            twin.metrics[name] = twin.all_metrics[name] = _fresh_copy(metric)
        return twin

    def around_fit(self, learn: Learner, run: Run) -> None:
        self.history = []  # here, because subclasses replace `before_fit`
        run()

    def before_fit(self, learn: Learner) -> None:
        learn.metrics = self

    def around_epoch(self, learn: Learner, run: Run) -> None:
        self._world = learn.world
        self._start_pass()
        with ExitStack() as stack:
            stack.callback(self._end_pass)
            for metric in self.metrics.values():
                # Batches wait here and are scored in bulk, so whoever holds a metric must first get those.
                for name in ("compute", "reset"):
                    shadow(stack, metric, name, partial(self._caught_up, getattr(metric, name)))
                if hasattr(metric, "_to_sync"):  # torchmetrics would add the other ranks' samples a second time
                    shadow(stack, metric, "_to_sync", False)
                    shadow(stack, metric, "sync_on_compute", False)
            run()

    def before_epoch(self, learn: Learner) -> None:
        for metric in self.all_metrics.values():
            metric.reset()

    def after_batch(self, learn: Learner) -> None:
        n_samples = 0 if self._world.filling_in else learn.n_samples
        preds = target = None
        if self.metrics:
            inputs, targets = split_batch(learn.batch, learn.n_inp)
            preds, target = own_copy(learn.preds), own_copy((targets or inputs)[0])
        if self._world.size > 1:
            self._unshared.append((preds, target, n_samples, learn.loss.detach()))
            if len(self._unshared) >= BATCHES_PER_EXCHANGE:
                self._share()
        else:
            self._add(preds, target, n_samples, learn.loss)

    def after_epoch(self, learn: Learner) -> None:
        self._share()
        row = {name: _plain(metric.compute()) for name, metric in self.all_metrics.items()}
        if self._saw_nan:  # argmax and top-k would score NaN predictions as if they were choices
            row.update(dict.fromkeys(self.metrics, math.nan))
        place = {"epoch": learn.epoch, "train": "train" if learn.training else "eval"}
        self.history.append(row | place)
        if learn.world.is_main and not learn.probing:
            self._log({name: format_value(value) for name, value in row.items()} | place)

    def _start_pass(self) -> None:
        self._waiting: list[tuple[Any, Any, int]] = []
        self._unshared: list[tuple[Any, Any, int, Tensor]] = []
        self._waiting_bytes = 0
        self._saw_nan = False

    def _end_pass(self) -> None:
        self._world = World()
        self._score_waiting()

    def _add(self, preds: Any, target: Any, n_samples: int, loss: Tensor) -> None:
        self.loss.update(loss, weight=n_samples)
        if self.metrics:
            first = not self._waiting
            self._waiting.append((preds, target, n_samples))
            self._waiting_bytes += sum(t.nbytes for t in tensors_in((preds, target)))
            full = self._waiting_bytes > MAX_WAITING_BYTES or len(self._waiting) >= MAX_WAITING_BATCHES
            if full or (first and not meters.gains_by_waiting(self.metrics.values(), preds)):
                self._score_waiting()

    def _share(self) -> None:
        """Give every process every batch, in one order, so that all compute the same values."""
        if self._world.size > 1:
            mine, self._unshared = to_cpu(self._unshared), []
            for batches in zip(*self._world.gather(mine)):
                for batch in batches:
                    if batch[2]:
                        self._add(*batch)

    def _score_waiting(self) -> None:
        waiting, self._waiting, self._waiting_bytes = self._waiting, [], 0
        self._saw_nan |= meters.feed(self.metrics.values(), waiting)

    def _caught_up(self, method: Callable[[], Any]) -> Any:
        self._score_waiting()
        return method()

    def state_dict(self) -> dict[str, Any]:
        self._share()
        self._score_waiting()
        tallies = {name: meters.metric_state(metric) for name, metric in self.all_metrics.items()}
        return {"history": self.history, "tallies": tallies, "saw_nan": self._saw_nan}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if set(state["tallies"]) != set(self.all_metrics):
            raise ValueError(f"The run was saved with the metrics {list(state['tallies'])}. Resume with the same.")
        self.history, self._saw_nan = list(state["history"]), state["saw_nan"]
        for name, metric in self.all_metrics.items():
            meters.load_metric_state(metric, state["tallies"][name])


def attached_metrics(learn: Learner) -> MetricsCB | None:
    """The MetricsCB of this fit: `learn.metrics`, unless that is left from an earlier one."""
    metrics = getattr(learn, "metrics", None)
    return metrics if any(cb is metrics for cb in learn.cbs) else None


def required_metrics(learn: Learner, user: object) -> MetricsCB:
    """The MetricsCB of this fit, which `user` cannot work without."""
    if (metrics := attached_metrics(learn)) is None:
        raise ValueError(f"{type(user).__name__} reads the rows of a MetricsCB. Add MetricsCB() to the callbacks.")
    return metrics


def _as_metric(name: str, metric: Any) -> Any:
    if isinstance(metric, type):
        raise TypeError(f"The metric `{name}` is a class. Pass an instance: {metric.__name__}().")
    if all(hasattr(metric, method) for method in ("update", "compute", "reset")):
        return metric
    if callable(metric):
        return meters.FunctionMetric(metric)
    raise TypeError(f"The metric `{name}` needs update, compute and reset, or must be a function f(preds, targets).")


def _fresh_copy(metric: Any) -> Any:
    """A deep copy of a metric, less the shadows that a running pass has put on it."""
    bare = copy.copy(metric)
    for name in ("compute", "reset"):
        if isinstance(vars(bare).get(name), partial):
            del vars(bare)[name]
    return copy.deepcopy(bare)


def _plain(value: Any) -> Any:
    """A metric's value as a float, or as lists or a dict of floats."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    value = value.squeeze().tolist() if hasattr(value, "tolist") else value
    return [_plain(item) for item in value] if isinstance(value, (list, tuple)) else float(value)


def format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {format_value(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(format_value, value))}]" if isinstance(value, list) else f"{value:.3f}"
