"""The loss and the metrics of each pass."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from miniai.callback import CANCELS, Callback, Run, World
from miniai.callbacks import meters
from miniai.state import shadow
from miniai.tensors import map_tensors, own_copy, split_batch, tensors_in, to_cpu, widen

if TYPE_CHECKING:
    from miniai.learner import Learner

Row = dict[str, Any]

MAX_WAITING_BYTES = 32 << 20
MAX_WAITING_BATCHES = 2048
MAX_SPANNED_BYTES = 4 << 20  # of inputs on the CPU, where small tensors kept among large ones swell the heap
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
        self._in_pass = self._saw_nan = False
        self._waiting: list[meters.Pair] = []  # batches that the metric objects have not been given yet
        self._input_bytes = 0
        self._unshared: list[Any] = []  # batches that the other processes have not been given yet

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
        with ExitStack() as stack:
            if self._in_pass:  # a callback runs this pass inside another, which must find its tallies as they were
                stack.callback(self._load_tallies, own_copy(self._tallies()))
            else:
                self._world, self._unshared, self._waiting = learn.world, [], []
                for metric in self.metrics.values():
                    # Batches wait here and are scored in bulk, so whoever holds a metric must first get those.
                    for name in ("compute", "reset"):
                        shadow(stack, metric, name, partial(self._caught_up, getattr(metric, name)))
                    if hasattr(metric, "_to_sync"):  # torchmetrics would count other processes' samples twice
                        shadow(stack, metric, "_to_sync", False)
                        shadow(stack, metric, "sync_on_compute", False)
            shadow(stack, self, "_in_pass", True)
            self._saw_nan = False
            try:
                run()
            except tuple(CANCELS.values()):
                self._score_waiting()
                raise
            self._score_waiting()

    def before_epoch(self, learn: Learner) -> None:
        for metric in self.all_metrics.values():
            metric.reset()

    def after_batch(self, learn: Learner) -> None:
        means, pair = [learn.loss], None
        if self.metrics:
            inputs, targets = split_batch(learn.batch, learn.n_inp)
            pair = own_copy(learn.preds), own_copy((targets or inputs)[0])
            if not self._waiting:
                self._input_bytes = sum(t.nbytes for t in tensors_in(inputs) if t.is_cpu and t.layout == torch.strided)
            means += [metric.f(*map_tensors(widen, pair)) for metric in self._functions()]
        if self._world.size == 1:
            return self._add(means, pair, learn.n_samples)
        if not self._world.filling_in:
            self._unshared.append((learn.iter, map_tensors(Tensor.detach, means), pair, learn.n_samples))
        if (learn.iter + 1) % BATCHES_PER_EXCHANGE == 0:
            self._share()

    def after_epoch(self, learn: Learner) -> None:
        self._share()
        row = {name: _plain(metric.compute()) for name, metric in self.all_metrics.items()}
        if self._saw_nan:  # argmax and top-k would score NaN predictions as if they were choices
            row.update(dict.fromkeys(self.metrics, math.nan))
        place = {"epoch": learn.epoch, "train": pass_name(learn)}
        self.history.append(row | place)
        if learn.world.is_main and not learn.probing:
            self._log({name: format_value(value) for name, value in row.items()} | place)

    def _functions(self) -> list[meters.FunctionMetric]:
        return [metric for metric in self.metrics.values() if type(metric) is meters.FunctionMetric]

    def _objects(self) -> list[Any]:
        return [metric for metric in self.metrics.values() if type(metric) is not meters.FunctionMetric]

    def _add(self, means: list[Any], pair: meters.Pair | None, n_samples: int) -> None:
        for metric, mean in zip((self.loss, *self._functions()), means):
            metric.update(mean, weight=n_samples)
        if pair is None:
            return
        if not self._waiting:  # the batches of a pass are much alike, so the first one decides for those after it
            size = 1 + sum(t.nbytes for t in tensors_in(pair))
            spanned = MAX_SPANNED_BYTES // max(self._input_bytes, 1)
            waits = meters.gains_by_waiting(self._objects(), pair[0])
            self._room = min(MAX_WAITING_BYTES // size, MAX_WAITING_BATCHES, spanned) if waits else 0
        self._waiting.append(pair)
        if len(self._waiting) >= self._room:
            self._score_waiting()

    def _share(self) -> None:
        """Give every process every batch, in one order, so that all compute the same values."""
        if self._in_pass and self._world.size > 1:
            batches = [batch for part in self._world.gather(to_cpu(self._unshared)) for batch in part]
            self._unshared = []
            for _, *batch in sorted(batches, key=lambda batch: batch[0]):
                self._add(*batch)

    def _score_waiting(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._saw_nan |= meters.feed(self._objects(), waiting)

    def _caught_up(self, method: Callable[[], Any]) -> Any:
        self._score_waiting()
        return method()

    def _tallies(self) -> dict[str, Any]:
        self._share()
        self._score_waiting()
        tallies = {name: meters.metric_state(metric) for name, metric in self.all_metrics.items()}
        return {"tallies": tallies, "saw_nan": self._saw_nan}

    def _load_tallies(self, state: dict[str, Any]) -> None:
        self._saw_nan = state["saw_nan"]
        for name, metric in self.all_metrics.items():
            meters.load_metric_state(metric, state["tallies"][name])

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, **self._tallies()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if set(state["tallies"]) != set(self.all_metrics):
            raise ValueError(f"The run was saved with the metrics {list(state['tallies'])}. Resume with the same.")
        self.history = list(state["history"])
        self._load_tallies(state)


def attached_metrics(learn: Learner) -> MetricsCB | None:
    """The MetricsCB of this fit. Of several, that is `learn.metrics`."""
    attached = [cb for cb in learn.cbs if isinstance(cb, MetricsCB)]
    return next((cb for cb in attached if cb is getattr(learn, "metrics", None)), next(iter(attached), None))


class RowReader(Callback):
    """A callback that acts on the row of each pass, once every `after_epoch` has run."""

    in_probes = False

    def before_fit(self, learn: Learner) -> None:
        if (metrics := attached_metrics(learn)) is None:
            raise ValueError(f"{type(self).__name__} reads the rows of a MetricsCB. Add MetricsCB() to the callbacks.")
        self._metrics = metrics

    def around_epoch(self, learn: Learner, run: Run) -> None:
        n_rows, kind = len(self._metrics.history), pass_name(learn)
        try:
            run()
        finally:
            if rows := [row for row in self._metrics.history[n_rows:] if row["train"] == kind]:
                self._on_row(learn, rows[-1])

    def _on_row(self, learn: Learner, row: Row) -> None:
        raise NotImplementedError


def pass_name(learn: Learner) -> str:
    """What rows call the pass that is running."""
    return "train" if learn.training else "eval"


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
