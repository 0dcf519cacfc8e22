"""The losses of a fit, kept once for the bars, the logs, the schedules and the probes to read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from statistics import median, pstdev
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from miniai.buffer import Buffer
from miniai.replay import hand_over
from miniai.state import APPENDED
from miniai.tensors import as_number

if TYPE_CHECKING:
    from miniai.learner import Learner

Row = dict[str, Any]
Weights = dict[str, Tensor | None]  # by name; None for a lazy layer's, which has no values yet
RESERVED = ("loss", "epoch", "train")  # the columns that every row has
MAX_KEPT_BYTES = 128 * 2**20  # of starting weights: ResNet-50's fit, and so do a large model's adapters
MIN_TO_JUDGE = 30  # batches, before which a flat loss means nothing


class Mean:
    """A weighted mean in float64, or a plain sum of values that are sums themselves."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all values."""
        self.total, self.weight, self.is_sum = 0.0, 0.0, False

    def update(self, value: Any, weight: Any = 1.0, is_sum: bool = False) -> None:
        """Add a value. One of weight 0 counts for nothing, even if it is NaN."""
        if weight := float(weight):
            self.total += float(as_number(value)) * weight
            self.weight += weight
            self.is_sum = is_sum

    def compute(self) -> Tensor:
        """The mean so far, or NaN if there is no value."""
        return torch.tensor(float(self), dtype=torch.float64)

    def __float__(self) -> float:
        return math.nan if not self.weight else self.total if self.is_sum else self.total / self.weight


class Record:
    """What `learn.record` keeps of the latest fit. Adding to it never waits for a device; reading it does.

    `passes` has a row for each finished pass: its `epoch`, `train` ("train" or "eval"), `loss`, and the mean of each
    name that was logged, over all processes. `pass_ends` has the number of training batches by the end of each.
    """

    def __init__(self) -> None:
        self.passes: list[Row] = []
        self.pass_ends: list[int] = []
        self.row: Row | None = None  # that of the latest pass, once it has ended
        self._losses: list[float] = []
        self._rates: list[float] = []
        self._means: dict[str, Mean] = defaultdict(Mean)  # of the running pass, on this process
        self._buffer = Buffer(self._take)

    @property
    def losses(self) -> list[float]:
        """The loss of each training batch, on this process."""
        self._buffer.flush()
        return self._losses

    @property
    def rates(self) -> list[float]:
        """The optimizer's highest rate at each training batch."""
        self._buffer.flush()
        return self._rates

    def means(self) -> dict[str, float]:
        """The loss and the logged values of the latest pass. Until it ends, they are this process's alone."""
        if self.row is not None:
            return {name: value for name, value in self.row.items() if name not in ("epoch", "train")}
        self._buffer.flush()
        return {"loss": math.nan} | {name: float(mean) for name, mean in self._means.items()}

    def start_pass(self) -> None:
        """Begin new means."""
        self._buffer.flush()
        self._means, self.row = defaultdict(Mean), None

    def add_batch(self, learn: Learner) -> None:
        """Note the loss of a batch that is done."""
        if (loss := getattr(learn, "loss", None)) is not None and not getattr(loss, "is_meta", False):
            rate = _highest_rate(learn.opt) if learn.training else None
            self._buffer.add(("loss", as_number(loss), as_number(learn.batch_weight), learn.loss_is_sum, rate))

    def log(self, learn: Learner, name: str, value: Any, weight: Any) -> None:
        """Do `learn.log`."""
        if name in RESERVED or not learn.batches:
            cause = "every row has that column: choose another name" if learn.batches else "no pass is running"
            raise ValueError(f"learn.log cannot add `{name}` to the row of a pass, as {cause}.")

        def keep(value: Any, weight: Any) -> None:
            if self.row is not None:
                self.row[name] = float(value)
            elif not learn.world.filling_in:
                self._buffer.add((name, value, weight, False, None))

        if weight is None:
            weight = learn.n_samples if hasattr(learn, "batch") else 1
        hand_over(keep, value.detach().float().mean() if isinstance(value, Tensor) else float(value), weight)

    def _take(self, entry: tuple[str, Any, Any, bool, Any]) -> None:
        name, value, weight, is_sum, rate = entry
        self._means[name].update(value, weight, is_sum)
        if rate is not None:
            self._losses.append(float(value))
            self._rates.append(float(rate))

    def end_pass(self, learn: Learner) -> None:
        """Join the means of all processes into the pass's row."""
        means: dict[str, Mean] = defaultdict(Mean, loss=Mean())
        for part in learn.world.gather(self._tallies()):
            for name, (total, weight, is_sum) in part.items():
                means[name].total += total
                means[name].weight += weight
                means[name].is_sum |= is_sum
        place = {"epoch": learn.epoch, "train": "train" if learn.training else "eval"}
        self.row = {name: float(mean) for name, mean in means.items()} | place
        self.passes.append(self.row)
        self.pass_ends.append(len(self._losses))

    @contextmanager
    def keeping_pass(self) -> Iterator[None]:
        """Go on with the running pass after one that a callback runs inside it."""
        means, row = self._means, self.row
        try:
            yield
        finally:
            self._buffer.flush()
            self._means, self.row = means, row

    def _tallies(self) -> dict[str, tuple[float, float, bool]]:
        self._buffer.flush()
        return {name: (mean.total, mean.weight, mean.is_sum) for name, mean in self._means.items()}

    def state_dict(self) -> dict[str, Any]:
        """All that is recorded."""
        lists = {"losses": self.losses, "rates": self.rates, "passes": self.passes, "pass_ends": self.pass_ends}
        return {APPENDED: lists, "tallies": self._tallies()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`."""
        self.start_pass()
        lists = state[APPENDED]
        self._losses, self._rates = list(lists["losses"]), list(lists["rates"])
        self.passes, self.pass_ends = list(lists["passes"]), list(lists["pass_ends"])
        for name, tally in state["tallies"].items():
            self._means[name].total, self._means[name].weight, self._means[name].is_sum = tally


def ended_at_nan(learn: Learner) -> bool:
    """Whether the last batch trained with a loss that is not finite. If that stopped the fit, it was never recorded."""
    last = getattr(learn, "loss", None) if learn.training else None
    return isinstance(last, Tensor) and not last.is_meta and not last.isfinite().all() and bool(learn.batch_weight)


def trouble(record: Record) -> Literal["diverged", "learnt nothing"] | None:
    """What a fit's training losses show to have gone wrong, if anything. It reads at most a few hundred of them."""
    losses = record.losses
    if not losses:
        return None
    first, n = losses[0], min(max(len(losses) // 5, 3), 200)
    last = [loss if math.isfinite(loss) else math.inf for loss in losses[-n:]]
    end = median(last)
    # The first batch may be an easy one, and the next few may have exploded already.
    usual = min(median(losses[:5]), first + 100 * abs(first))
    # A loss near 0 varies severalfold by chance.
    if end == math.inf or end > max(usual + 2 * abs(usual), min(max(losses[:5]), first + 1000 * abs(first))):
        return "diverged"
    if len(losses) < MIN_TO_JUDGE:
        return None
    noise, early = pstdev(filter(math.isfinite, last)), median(losses[:n])
    if early > first + 3 * noise and end < first + 0.1 * abs(first):
        early = first  # coming back to the first loss after a spike is no progress
    falls = (first - end - 3 * noise, early - end - 2 * noise / math.sqrt(n))
    return None if max(falls) > 0.03 * abs(early) else "learnt nothing"


@dataclass
class LastFit:
    """What `learn.last_fit` keeps of the latest fit that trained, so that the diagnosis can repeat its start."""

    record: Record
    model_id: int
    cbs: list[Any]  # those that were passed to `fit`
    lr: float | None  # as it was passed to `fit`
    was_trained: bool  # whether the model had learnt anything before
    weights: Weights | None  # those that it started from, unless they are over `MAX_KEPT_BYTES`

    def is_of(self, model: nn.Module) -> bool:
        """Whether this fit took a batch, and was of `model` as it is built now. It may have a new head since."""
        parameters, buffers = dict(model.named_parameters()), dict(model.named_buffers())
        kept = ((name, t) for name, t in (self.weights or {}).items() if name not in buffers)
        is_alike = all(name in parameters and (t is None or t.shape == parameters[name].shape) for name, t in kept)
        return self.model_id == id(model) and is_alike and bool(self.record.losses)


def host_weights(model: nn.Module, max_bytes: float = math.inf) -> Weights | None:
    """A copy in the host's memory of all that training can change in `model`, or None if that is over `max_bytes`."""
    named = chain(((name, p) for name, p in model.named_parameters() if p.requires_grad), model.named_buffers())
    tensors = {name: None if nn.parameter.is_lazy(t) or t.is_meta else t.detach() for name, t in named}
    if sum(t.numel() * t.element_size() for t in tensors.values() if t is not None) > max_bytes:
        return None
    return {name: None if t is None else t.to("cpu", copy=True) for name, t in tensors.items()}


def _highest_rate(opt: Any) -> Any:
    # An optimizer written by hand has no groups, and mostly keeps its rate as `lr`.
    groups = getattr(opt, "param_groups", None) or [{"lr": getattr(opt, "lr", math.nan)}]
    rates = [math.nan if group.get("lr") is None else as_number(group["lr"]) for group in groups]
    return rates[0] if isinstance(rates[0], Tensor) else max(rates)  # comparing rates on a device would wait for it
