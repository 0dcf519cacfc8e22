"""Metric objects, and feeding them many batches at a time without changing what they compute."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from miniai.callback import World
from miniai.tensors import leaves, main_output, own_copy, to_cpu, to_device

Pair = tuple[Any, Any]  # a batch's predictions and its target

# torcheval metrics that only count, so that one update on joined batches equals an update on each.
_COUNTING = {
    f"{kind}{measure}"
    for kind in ("Binary", "Multiclass")
    for measure in ("Accuracy", "ConfusionMatrix", "F1Score", "Precision", "Recall")
}


class Mean:
    """A weighted mean in float64. Values on a device stay there until the mean is read."""

    MAX_WAITING = 4096

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.total, self.weight = 0.0, 0.0
        self._waiting: list[tuple[Tensor, float]] = []

    def update(self, value: Any, weight: float = 1.0) -> None:
        if isinstance(value, Tensor):
            value = value if value.ndim == 0 else value.detach().float().mean()
            if not value.is_cpu:
                self._waiting.append((own_copy(value), weight))
                if len(self._waiting) >= self.MAX_WAITING:
                    self.compute()
                return
            value = value.item()
        self.total += float(value) * weight
        self.weight += weight

    def compute(self) -> Tensor:
        if self._waiting:
            (values, weights), self._waiting = zip(*self._waiting), []
            for value, weight in zip(torch.stack(values).tolist(), weights):  # waits for the device
                self.update(value, weight)
        return torch.tensor(self.total / self.weight if self.weight else math.nan, dtype=torch.float64)

    def tally(self) -> tuple[float, float]:
        """The weighted sum and the weight so far."""
        self.compute()
        return self.total, self.weight

    def over(self, world: World) -> float:
        """The mean over every process's values. All processes must call this at the same point."""
        totals, weights = zip(*world.gather(self.tally()))
        return sum(totals) / sum(weights) if sum(weights) else math.nan


class LossList:
    """A growing list of floats, fed with losses. Those on a device stay there until the list is read."""

    def __init__(self, values: Iterable[float] = ()) -> None:
        self._values = list(values)
        self._waiting: list[Tensor] = []

    def append(self, value: Tensor) -> None:
        if value.is_cpu and value.ndim == 0 and not self._waiting:
            self._values.append(value.item())
        else:
            self._waiting.append(own_copy(value) if value.ndim == 0 else value.detach().float().mean())

    def read(self) -> list[float]:
        if self._waiting:
            self._values += torch.stack(self._waiting).tolist()  # waits for the device
            self._waiting = []
        return self._values


class FunctionMetric(Mean):
    """The mean over samples of `f(preds, targets)`, which gives a batch's mean."""

    def __init__(self, f: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.f = f


def _library(metric: Any) -> str:
    return type(metric).__module__.partition(".")[0]


def _joined(items: Sequence[Any]) -> Tensor | None:
    """The items as one tensor, if they are tensors that differ only in length."""
    kinds = {(t.shape[1:], t.dtype) if isinstance(t, Tensor) and t.ndim else None for t in items}
    return None if len(kinds) > 1 or None in kinds else items[0] if len(items) == 1 else torch.cat(list(items))


def _on_cpu(items: Sequence[Any], whole: Tensor | None) -> Sequence[Any]:
    """The items on the CPU: as parts of `whole`, where they could be joined and moved in one copy."""
    return [to_cpu(item) for item in items] if whole is None else whole.split([item.shape[0] for item in items])


def feed(metrics: Sequence[Any], batches: Sequence[Pair]) -> bool:
    """Update each metric with `(preds, target)` batches. Returns whether a prediction was NaN."""
    saw_nan = False
    for _, group in groupby(batches, key=lambda batch: getattr(batch[0], "shape", (0,))[1:]):
        preds, targets = zip(*group)
        all_preds, all_targets = to_cpu((_joined(preds), _joined(targets)))  # waits for the device
        outputs = [all_preds] if all_preds is not None else map(main_output, preds)
        saw_nan |= any(isinstance(t, Tensor) and bool(t.isnan().any()) for t in outputs)
        for metric in metrics:
            pairs: Iterable[Pair]
            if _only_counts(metric) and all_preds is not None and all_targets is not None:
                pairs = [(all_preds, all_targets)]
            elif not isinstance(main_output(preds[0]), Tensor):
                pairs = zip(preds, targets)  # a Distribution cannot move, so its target stays with it
            else:
                takes_tensors = _library(metric) in ("torcheval", "torchmetrics")
                given = list(map(main_output, preds)) if takes_tensors else preds
                pairs = zip(_on_cpu(given, all_preds), _on_cpu(targets, all_targets))
            device = getattr(metric, "device", None)
            for pair in pairs:
                metric.update(*(pair if device is None else to_device(pair, device)))
    return saw_nan


def _only_counts(metric: Any) -> bool:
    return _library(metric) == "torcheval" and type(metric).__name__ in _COUNTING


def gains_by_waiting(metrics: Iterable[Any], preds: Any) -> bool:
    """Whether to put off the update: it would wait for a device, or can be joined with later ones."""
    output = main_output(preds)
    return isinstance(output, Tensor) and (not output.is_cpu or all(map(_only_counts, metrics)))


def _is_plain(value: Any) -> bool:
    return all(leaf is None or isinstance(leaf, Tensor) or type(leaf) in (bool, int, float) for leaf in leaves(value))


def metric_state(metric: Any) -> dict[str, Any]:
    """A metric's tallies: its attributes that hold only tensors and numbers."""
    if isinstance(metric, Mean):
        metric.compute()
    if hasattr(metric, "metric_state"):  # torchmetrics
        return {**metric.metric_state, "_update_count": metric._update_count, "_computed": None}
    if _library(metric) == "torcheval":
        return metric.state_dict()
    return {name: value for name, value in vars(metric).items() if _is_plain(value)}


def load_metric_state(metric: Any, state: dict[str, Any]) -> None:
    """Restore `metric_state(metric)`."""
    for name, value in to_device(own_copy(state), getattr(metric, "device", "cpu")).items():
        setattr(metric, name, value)
