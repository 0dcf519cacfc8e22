"""The learning-rate finder: raise the rate on every step, and read a good one off the loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import TYPE_CHECKING, Any

from torch import nn

from miniai.callback import Callback, CancelFitException, Run
from miniai.callbacks.meters import Mean
from miniai.plot import subplots
from miniai.probes.results import Picture, announce
from miniai.state import probing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from miniai.learner import Learner

MAX_LR = 1e4  # ends a sweep whose loss never rises
MIN_STEPS = 5  # fewer cannot tell a rise from the noise between batches
SHARE_OF_FALL = 0.95


def _noise(losses: Sequence[float]) -> float:
    """A change of the loss too large to come from the choice of batch."""
    return 3 * median(abs(b - a) for a, b in pairwise(losses))


def _smooth(losses: Sequence[float]) -> list[float]:
    return [median(losses[max(i - 2, 0) : i + 3]) for i in range(len(losses))]


def _has_diverged(losses: Sequence[float], max_mult: float) -> bool:
    """Whether the last loss is `max_mult` times the best, in a form that holds near zero and below it."""
    *earlier, last = losses
    if len(earlier) < MIN_STEPS:
        return False
    best = min(earlier)
    return last - best > (max_mult - 1) * max(abs(best), _noise(earlier))


def _turning_rate(lrs: Sequence[float], losses: Sequence[float]) -> tuple[float | None, str]:
    """The rate that a curve points to, before any allowance for momentum, and the reason in words."""
    losses = [loss for loss in losses if math.isfinite(loss)]
    if len(losses) < MIN_STEPS:
        return None, f"only {len(losses)} steps had a finite loss. Check the data, and lower start_lr or add epochs"
    start, noise = median(losses[:MIN_STEPS]), _noise(losses)
    stable = _smooth(_before_first_blow_up(losses, start))
    if (fall := start - min(stable)) > noise:
        step = next(i for i, loss in enumerate(stable) if loss <= start - SHARE_OF_FALL * fall)
        return lrs[step], "below where the loss stopped falling"
    step = next((i for i, loss in enumerate(_smooth(losses)) if loss > start + noise), len(losses) - 1)
    if len(losses) == len(lrs) and max(losses[step:]) <= start + noise:
        return None, f"the loss did not change up to a rate of {lrs[-1]:.2g}. Check the gradients, or add epochs"
    return lrs[step] / 10, "the loss never fell, so this is well below where it began to rise"


def _before_first_blow_up(losses: list[float], start: float) -> list[float]:
    """The curve until it gives back its whole fall. A model may recover from that in a sweep, but seldom in a fit."""
    fallen = next(i for i, loss in enumerate(losses) if loss <= (start + min(losses)) / 2)
    return losses[: next((i for i in range(fallen, len(losses)) if losses[i] > start), None)]


def _lag_allowance(learn: Learner, group: dict[str, Any]) -> float:
    """Momentum delays a rate's effect, so the curve turns at too high a one. The exponents are fitted to runs."""
    momentum = float(max(group.get("momentum", 0), group.get("betas", (0,))[0], getattr(learn, "mom", 0)))
    like_adam = "betas" in group and "momentum" not in group
    return max(1 - momentum, 0.01) ** (0.45 if like_adam else 0.68)


class LRFinderCB(Callback):
    """Multiply the rate by `gamma` on every optimizer step, end the fit when the loss diverges, and plot it.

    That is at a non-finite loss, or a rise to `max_mult` times the best. The sweep begins at `start_lr`, by default
    the fit's rate, and leaves `lrs`, `losses`, `suggestion` and `figure`. It trains the model; `lr_find` does not.
    """

    order = 40  # after callbacks that replace the optimizer or set rates
    in_probes = False

    def __init__(self, gamma: float = 1.3, max_mult: float = 3, start_lr: float | None = None) -> None:
        if not (gamma > 1 and max_mult > 1 and (start_lr is None or 0 < start_lr < MAX_LR)):
            raise ValueError(
                f"The rate finder got gamma={gamma}, max_mult={max_mult} and start_lr={start_lr}. "
                f"The first two must be above 1, and start_lr between 0 and {MAX_LR:g}."
            )
        self.gamma, self.max_mult, self.start_lr = gamma, max_mult, start_lr
        self.lrs: list[float] = []
        self.losses: list[float] = []
        self.suggestion: float | None = None

    def around_fit(self, learn: Learner, run: Run) -> None:
        self.lrs, self.losses, self.suggestion = [], [], None
        try:
            run()
        except CancelFitException:
            self._conclude()
            raise
        self._conclude()

    def before_fit(self, learn: Learner) -> None:
        if not getattr(learn.opt, "param_groups", None):
            raise TypeError(f"The rate finder sets rates in `param_groups`, and {type(learn.opt).__name__} has none.")
        rates = [float(group["lr"]) for group in learn.opt.param_groups]
        # The sweep stands for the Learner's `lr`, where a group runs at it; the other groups keep their ratios.
        main = rates.index(learn.lr if learn.lr and learn.lr in rates else max(rates))
        self._ratios = [rate / rates[main] if rates[main] else 1.0 for rate in rates]
        self._rate = self.start_lr or rates[main]
        if not self._rate:
            raise ValueError("LRFinderCB multiplies the fit's rate, which is 0. Give LRFinderCB(start_lr=1e-5).")
        self._allowance = _lag_allowance(learn, learn.opt.param_groups[main])
        self._window = Mean()  # the loss of the batches that make up one step

    def before_batch(self, learn: Learner) -> None:
        self._counted = False

    def _count(self, learn: Learner) -> None:
        """Add this batch's loss to the step's, once."""
        if learn.training and not self._counted:
            self._counted = True
            own = learn.loss.detach().float().mean().item()  # waits for the device
            for loss, n_samples in learn.world.gather((own, 0 if learn.world.filling_in else learn.n_samples)):
                self._window.update(loss, n_samples)
            if not math.isfinite(self._window.total):
                self._record()

    after_batch = _count

    def around_step(self, learn: Learner, run: Run) -> None:
        self._count(learn)
        for group, ratio in zip(learn.opt.param_groups, self._ratios):
            group["lr"] = self._rate * ratio
        self._record()
        run()

    def _record(self) -> None:
        self.lrs.append(self._rate)
        self.losses.append(float(self._window.compute()))
        self._window.reset()
        self._rate *= self.gamma
        if not math.isfinite(self.losses[-1]) or _has_diverged(self.losses, self.max_mult) or self._rate > MAX_LR:
            raise CancelFitException

    def _conclude(self) -> None:
        rate, self.reason = _turning_rate(self.lrs, self.losses)
        self.suggestion = None if rate is None else rate * self._allowance
        self.figure = _plot(self.lrs, self.losses, self.suggestion)


def _plot(lrs: Sequence[float], losses: Sequence[float], suggestion: float | None) -> Figure:
    figure, (ax,) = subplots(figsize=(6, 4), layout="constrained")
    finite = [loss for loss in losses if math.isfinite(loss)]
    ax.plot(lrs[: len(finite)], finite, label="loss")
    ax.set(xscale="log", xlabel="learning rate", ylabel="training loss")
    if finite:  # an exploded loss would flatten the rest of the curve
        low = min(finite)
        if (span := max(finite[: max(finite.index(low) + 1, MIN_STEPS)]) - low) > 0:
            ax.set_ylim(low - 0.1 * span, low + 1.6 * span)
    if suggestion is not None:
        ax.axvline(suggestion, color="tab:red", linestyle="--", label=f"suggested rate {suggestion:.2g}")
        ax.legend(loc="lower left")
    ax.grid(alpha=0.3)
    return figure


class RateSweep(Picture):
    """What `lr_find` found: `lrs`, `losses`, `figure`, and a `suggestion`, which is None if the curve shows none."""

    def __init__(self, finder: LRFinderCB) -> None:
        super().__init__(finder.figure)
        self.lrs, self.losses = finder.lrs, finder.losses
        self.suggestion, self._reason = finder.suggestion, finder.reason

    def __repr__(self) -> str:
        verdict = "No rate to suggest" if self.suggestion is None else f"Suggested rate {self.suggestion:.2g}"
        return f"{verdict}: {self._reason}."

    def _ipython_display_(self) -> None:
        print(self)
        super()._ipython_display_()


def lr_find(
    learn: Learner, gamma: float = 1.3, max_mult: float = 3, start_lr: float = 1e-5, max_epochs: int = 10
) -> RateSweep:
    """Train from `start_lr`, times `gamma` on each step, until the loss diverges; plot it, and suggest a rate.

    Nothing changes, not even the random state. Schedules, loggers and checkpoints sit the sweep out.
    """
    if any(map(nn.parameter.is_lazy, [*learn.model.parameters(), *learn.model.buffers()])):
        raise ValueError(
            "lr_find could not undo its training of lazy layers that have no weights yet. "
            "Run a batch through the model first, as `learn.summary()` does."
        )
    finder = LRFinderCB(gamma, max_mult, start_lr)
    with probing(learn, restore_rng=True):
        learn.fit(max_epochs, valid=False, cbs=finder)
    announce(result := RateSweep(finder))
    return result
