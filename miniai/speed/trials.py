"""Timing a few real steps under each setting, and keeping those that are faster and give the same step."""

from __future__ import annotations

import copy
import math
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn, optim

from miniai.accel import CompileCB, CudaGraphCB, MixedPrecision
from miniai.accel.precision import has_bf16
from miniai.callback import Around, Callback, CancelFitException, Order
from miniai.callbacks import GradAccumCB
from miniai.probes.probing import probing
from miniai.speed.settings import SpeedSettings
from miniai.state.attributes import is_ours
from miniai.state.digest import sampled
from miniai.tensors import device_of, map_tensors, own_copy, tensors_in

if TYPE_CHECKING:
    from miniai.learner import Learner

TRIAL_SHARE = 0.05
MAX_STEPS = 40  # of one trial
LEAST_STEPS, LEAST_SAMPLES = 10, 8  # that all trials need, and that one step of theirs does
ENOUGH_SECONDS = 0.05  # of timed steps, for small ones to rise above the clock's noise
LEAST_GAIN, LEAST_GAIN_OF_PRECISION = 1.03, 1.1  # lower precision has a price, so it must be clearly faster
LEAST_GAIN_OF_LAYOUT_ON_A_PART = 0.95  # its fixed cost, reordering the weights, weighs more there than in the fit
MAX_LOSS_ERROR, MAX_GRADIENT_ERROR = 0.02, 0.5  # relative; a deep network magnifies rounding in its gradient
COMPILE_SECONDS = 60  # what a first compilation is taken to cost
# Seconds a thread, above which no fewer are tried. Any `torch.set_num_threads` stops MKL from choosing its own number
# for the rest of the process, which can slow attention by a quarter, so that trial must be likely to win.
SMALL_STEP = 0.002
_AROUND_STEPS = [f"{when}_{what}" for when in ("before", "around", "cleanup") for what in ("fit", "epoch")]
_AROUND_STEPS += ["around_batches", "after_batch"]
_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def clock(device: torch.device) -> float:
    """The time, once the device has done all that it was given."""
    if device.type in ("cuda", "mps"):
        torch.accelerator.synchronize(device)
    return time.perf_counter()


@dataclass
class Trial:
    """A few steps under some `settings`: the `seconds` of the quickest, and why they were `dropped`, if they were."""

    settings: SpeedSettings
    seconds: float = math.inf
    dropped: str = ""
    loss: float = math.nan  # of the first step, as the gradient is
    gradient: Tensor | None = field(default=None, repr=False)  # a sample of it
    optimizer_seconds: float = math.inf


class _TrialCB(Callback):
    order = Order.EARLY  # before gradients are clipped

    def __init__(self, trial: Trial, to_beat: float) -> None:
        self.trial, self.to_beat = trial, to_beat
        self.warm_up = 5 if trial.settings.graphs else 1  # a graph is captured after some watched steps
        self.times: list[float] = []

    def around_batches(self, learn: Learner) -> Around:
        for module in learn.model.modules():
            if isinstance(module, _DROPOUTS):  # its draws depend on the layout, and the steps are to be compared
                module.eval()
        self.device = device_of(learn.model)
        with self.trial.settings.applied(learn):
            yield
        raise CancelFitException  # a trial never gets to `after_epoch` or `after_fit`

    def around_batch(self, learn: Learner) -> Around:
        began = clock(self.device)
        yield
        if learn.n_steps:  # float16 finds its scale by skipping steps
            self.times.append(clock(self.device) - began)
        timed = self.times[self.warm_up :]
        self.trial.seconds = min(timed, default=math.inf)
        if timed and (sum(timed) > ENOUGH_SECONDS or min(timed) > 2 * self.to_beat):
            raise CancelFitException

    def after_backward(self, learn: Learner) -> None:
        if not learn.n_steps:
            grads = [p.grad.to_dense() for p in learn.model.parameters() if p.grad is not None]
            self.trial.loss = float(learn.loss.detach())
            self.trial.gradient = torch.cat([torch.zeros(1), *(sampled(g, 1024).float().cpu() for g in grads)])

    def around_step(self, learn: Learner) -> Around:
        began = clock(self.device)
        yield
        self.trial.optimizer_seconds = min(self.trial.optimizer_seconds, clock(self.device) - began)


def _steps_only(cb: Any) -> Any:
    """`cb`, or a copy without the user's methods for what lies around the steps, where they open, log and close."""
    names = [name for name in _AROUND_STEPS if hasattr(cb, name) and not is_ours(getattr(cb, name))]
    if names:
        vars(cb := copy.copy(cb)).update(dict.fromkeys(names))
    return cb


def _run(learn: Learner, batch: Any, settings: SpeedSettings, to_beat: float) -> Trial:
    trial = Trial(settings)
    batches = (own_copy(batch) for _ in range(MAX_STEPS))
    has_begun = learn.fitting  # the user's callbacks are then set up already
    with probing(learn, True, {True: batches}), warnings.catch_warnings(action="ignore"):
        learn.cbs = [_steps_only(cb) if has_begun else cb for cb in learn.cbs if not isinstance(cb, GradAccumCB)]
        try:
            learn.fit(1, valid=False, cbs=_TrialCB(trial, to_beat))
        except Exception as error:  # whatever fails here would have failed in the fit
            trial.dropped = f"it failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return trial


def _strays(trial: Trial, plain: Trial) -> str:
    if trial.gradient is None or plain.gradient is None or trial.gradient.shape != plain.gradient.shape:
        return "it gave other gradients than the plain step"
    if not abs(trial.loss - plain.loss) <= MAX_LOSS_ERROR * abs(plain.loss):
        return f"its loss was {trial.loss:.4g}, and the plain step's {plain.loss:.4g}"
    error = float((trial.gradient - plain.gradient).norm() / plain.gradient.norm().clamp(min=1e-30))
    return "" if error <= MAX_GRADIENT_ERROR else f"its gradient was off by {error:.0%}"


@cache
def _cpu_has_fast_bf16() -> bool:
    """Whether a product is quicker in bfloat16. Where it is emulated, one step could take as long as all trials."""

    def seconds(dtype: torch.dtype) -> float:
        x, times = torch.ones(256, 256, dtype=dtype), []
        for _ in range(4):
            began = time.perf_counter()
            x @ x
            times.append(time.perf_counter() - began)
        return min(times)

    return seconds(torch.bfloat16) < seconds(torch.float32)


def _changes(learn: Learner, trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """What this device and this learner offer, the likeliest gain first. What the user has set is left alone."""
    device = device_of(learn.model)

    def lacks(kind: type) -> bool:
        return not any(isinstance(cb, kind) for cb in learn.cbs)

    has_images = any(p.ndim == 4 for p in learn.model.parameters() if not nn.parameter.is_lazy(p))
    if has_images and device.type != "mps" and not any(getattr(cb, "channels_last", False) for cb in learn.cbs):
        yield {"channels_last": True}
    if lacks(MixedPrecision) and (device.type != "cpu" or _cpu_has_fast_bf16()):
        yield {"precision": "bfloat16" if has_bf16(device) else "float16"}
    if lacks(CudaGraphCB) and device.type == "cuda" and learn.world.size == 1:
        yield {"graphs": True}
    best = fastest(trials)
    can_fuse = isinstance(learn.opt, (optim.SGD, optim.Adam)) and not learn.opt.state
    if can_fuse and best.optimizer_seconds > 2 * (LEAST_GAIN - 1) * best.seconds:
        yield {"fused": True}
    threads = torch.get_num_threads()
    while device.type == "cpu" and (threads := threads // 2) and fastest(trials).seconds < SMALL_STEP * threads:
        yield {"threads": threads}
        if trials[-1].dropped:
            break
    if lacks(CompileCB):
        yield {"compiled": True}


def fastest(trials: list[Trial]) -> Trial:
    """The last trial that was kept. Each has the settings of the one kept before it, and one more."""
    return next((trial for trial in reversed(trials) if not trial.dropped), trials[0])


def _part_of(batch: Any, share: float) -> tuple[Any, float]:
    """About `share` of a batch's samples and the exact share, or all of it where its tensors are not by sample."""
    lengths = {t.shape[:1] for t in tensors_in(batch)}
    n = lengths.pop()[0] if len(lengths) == 1 and lengths != {()} else 0
    if (kept := max(int(share * n), LEAST_SAMPLES)) >= n:
        return batch, 1.0
    return map_tensors(lambda t: t[:kept], batch), kept / n


def _least_gain(change: dict[str, Any], part: float) -> float:
    if "precision" in change:
        return LEAST_GAIN_OF_PRECISION
    return LEAST_GAIN_OF_LAYOUT_ON_A_PART if "channels_last" in change and part < 1 else LEAST_GAIN


def run_trials(learn: Learner, batch: Any, n_batches: int, share: float, only: Any = None) -> list[Trial]:
    """Try the settings, or `only` those named, one by one on `batch`, for a fit of `n_batches`. Nothing changes.

    The trials may take `share` of the fit's plain time, and half of what the settings found so far will save. Where
    that is only a few steps, they run on a part of the batch.
    """
    batch, part = _part_of(batch, share * n_batches / LEAST_STEPS)
    n_batches = int(n_batches / part)
    if share * n_batches < 4:  # two steps each are needed to compare one setting with the plain step
        return [Trial(SpeedSettings())]
    began = time.perf_counter()
    trials = [plain := _run(learn, batch, SpeedSettings(), math.inf)]
    if plain.dropped or plain.gradient is None:  # the fit itself will say why
        return trials
    # The first step's setting-up is done once, and the fit would have paid for it.
    began = time.perf_counter() - min(time.perf_counter() - began, 2 * plain.seconds + ENOUGH_SECONDS)
    for change in _changes(learn, trials):
        if only is not None and change.keys().isdisjoint(only):
            continue
        if part < 1 and change.keys() & {"threads", "graphs"}:  # a smaller step would flatter them
            continue
        best = fastest(trials)
        allowed = n_batches * (share * plain.seconds + (plain.seconds - best.seconds) / 2)
        cost = COMPILE_SECONDS if "compiled" in change else best.seconds + max(best.seconds, ENOUGH_SECONDS)
        repays = "compiled" not in change or n_batches * best.seconds > 10 * COMPILE_SECONDS
        if not repays or time.perf_counter() - began + cost > allowed:
            continue
        trial = _run(learn, batch, replace(best.settings, **change), best.seconds)
        is_faster = trial.seconds * _least_gain(change, part) < best.seconds
        trial.dropped = trial.dropped or _strays(trial, plain) or ("" if is_faster else "it was no faster")
        trials.append(trial)
    return trials
