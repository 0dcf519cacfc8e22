"""What a check gets: the data, the last fit, and the means to experiment. Each fact is worked out on first use."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from miniai.activations import ActivationStats
from miniai.callback import Around, Callback
from miniai.diagnosis.bench import Bench, Edit, Remedy
from miniai.diagnosis.findings import CannotCheck, Finding
from miniai.diagnosis.first_steps import MAX_BATCHES, FirstSteps
from miniai.diagnosis.forward import Call, Calls, forward
from miniai.diagnosis.reading import Reading
from miniai.diagnosis.sample import Sample, some
from miniai.diagnosis.scores import Score
from miniai.init import LSUVCB
from miniai.parts import labels_of, own_parameters
from miniai.record import MAX_KEPT_BYTES, Mean, Weights, ended_at_nan, host_weights
from miniai.sgd import BaseSchedCB
from miniai.state.position import Stream
from miniai.state.trained import is_trained
from miniai.tensors import count_samples, map_tensors, tensors_in

if TYPE_CHECKING:
    from miniai.learner import Learner

MAX_TRIALS = 10
MIN_STEPS, MAX_STEPS = 40, 400  # of a trial, by default
TRIAL_FLOPS = 1.5e11  # which set its length between those
GOOD = 0.8  # a skill beyond which a setting that looks usual is not put to the test
NO_START = f"starting weights of over {MAX_KEPT_BYTES // 2**20} MiB are not kept"

Loss = Callable[[Call], Tensor]  # another loss, from the call of torch's that the learner made


@dataclass
class Result:
    """What came of a fit or a trial: scores on training and on held-out examples, and each batch's loss."""

    train: Score
    valid: Score
    losses: list[float]
    weights: Weights

    @property
    def final_loss(self) -> float:
        """The training loss over the last fifth, or infinity."""
        mean = fmean(self.losses[-max(len(self.losses) // 5, 1) :])
        return mean if math.isfinite(mean) else math.inf


class Lab:
    """A learner under examination. Nothing that a check does through it changes the learner."""

    def __init__(self, learn: Learner, cbs: list[Any], dl: Any, budget: int | None) -> None:
        self.learn, self.model, self.budget = learn, learn.model, budget
        self.last_fit = last = learn.last_fit if learn.last_fit and learn.last_fit.is_of(learn.model) else None
        self.cbs = list({id(cb): cb for cb in (*learn.cbs, *(last.cbs if last else ()), *cbs)}.values())
        self.was_trained = last.was_trained if last else is_trained(learn.model)
        runs = [cb for cb in self.cbs if not (self.was_trained and isinstance(cb, LSUVCB))]
        self.bench = Bench(learn, runs, last.lr if last else None, dl)
        self.steps_taken = 0

    # The data.

    @cached_property
    def train(self) -> Sample:
        """The first batches of the training data."""
        return self.read(training=True)

    @cached_property
    def valid(self) -> Sample:
        """The first batches of the validation data."""
        return self.read(training=False)

    def loader(self, training: bool) -> Any:
        """The training or the validation loader, if there is one that can be read without harm."""
        name = "training" if training else "validation"
        loader = self.bench.dl if training and self.bench.dl is not None else self.learn.loader(training)
        loader = loader.source() if isinstance(loader, Stream) else loader
        if loader is None:
            raise CannotCheck(f"there is no {name} loader")
        if isinstance(loader, Iterator):
            raise CannotCheck(f"the {name} data is a stream that reading would use up" + " (pass `dl=`)" * training)
        return loader

    def read(self, training: bool, seed: int = 0) -> Sample:
        """Read the first batches of a loader afresh."""
        self.loader(training)
        sample = Sample()
        self.bench.each_batch(sample.keep, None, {}, training, seed, [sample])
        if not sample.raw:
            raise CannotCheck("no batch reaches the model")
        return sample

    @property
    def has_valid(self) -> bool:
        """Whether there is validation data that can be read."""
        return not isinstance(self.learn.loader(training=False), (Iterator, type(None)))

    @cached_property
    def reading(self) -> Reading:
        """How the batches, the model and the loss fit together."""
        return Reading(self)

    @cached_property
    def recorded(self) -> list[Finding]:
        """The findings of an `ActivationStats` that watched the last fit, with those of its `GradStats`."""
        stats = [cb for cb in self.cbs if isinstance(cb, ActivationStats) and len(cb)]
        return stats[0].diagnose() if stats and self.last_fit else []

    # The weights.

    @cached_property
    def present(self) -> Weights:
        """The weights that the model has now."""
        return host_weights(self.model) or {}

    @property
    def knows_start(self) -> bool:
        """Whether `start` is what the fit began with."""
        return self.last_fit is None or self.last_fit.weights is not None

    @cached_property
    def start(self) -> Weights:
        """The weights that the last fit began with. Before any fit, or where they were not kept, the present ones."""
        if self.last_fit and self.last_fit.weights is not None:
            weights = self.last_fit.weights
        elif not are_finite(weights := self.present) and self.last_fit:
            raise CannotCheck(f"the weights are not finite, and {NO_START}")
        return weights

    @property
    def all_weights(self) -> list[Weights]:
        """The present weights, if they are other than the first and finite, and then the first."""
        return [self.present] * (self.start is not self.present and are_finite(self.present)) + [self.start]

    # Experiments.

    def look(self, look: Callable[[Learner], Any], weights: Weights | None = None, batch: Any = None) -> Any:
        """What `look(learn)` gives on a training batch, in evaluation mode, by default with the starting weights."""
        batch = self.train.raw[0] if batch is None else batch
        return self.bench.each_batch(look, [batch], self.start if weights is None else weights)[0]

    def score(
        self,
        weights: Weights,
        training: bool,
        edit: Edit | None = None,
        loss: Loss | None = None,
        batches: list[Any] | None = None,
        prepare: Callable[[Learner], Any] | None = None,
    ) -> Score:
        """How `weights` do in evaluation mode, on some training or validation batches, each after `edit`."""
        training, reading, mean = training or not self.has_valid, self.reading, Mean()

        def look(learn: Learner) -> tuple[Tensor, ...]:
            if prepare:
                prepare(learn)
            out = forward(learn, edit(learn.batch) if edit else None)
            value = loss(out.calls[0]).float().mean() if loss else out.loss
            answers = reading.task.answers(*reading.pair(out)) if reading.task else ()
            mean.update(value, learn.n_samples if not answers or len(answers[0]) else 0)
            return answers

        batches = batches or some((self.train if training else self.valid).raw, self.longest_trial // 3)
        if not are_finite(weights):
            return Score(math.nan, sum(map(count_samples, batches)))
        answers = tuple(map(torch.cat, zip(*self.bench.each_batch(look, batches, weights, training))))
        first = math.nan if reading.task or weights is self.start else self.first_scores[training].loss
        return Score(float(mean), sum(map(count_samples, batches)), reading.task, answers, first)

    @cached_property
    def first_scores(self) -> dict[bool, Score]:
        """The scores of the starting weights, by `training`."""
        return {training: self.score(self.start, training) for training in (True, False)}

    @cached_property
    def first_steps(self) -> FirstSteps:
        """What happens to the starting weights in a few steps at the highest rate."""
        steps = FirstSteps()
        self.bench.train(self.start, [self.peak_rate] * MAX_BATCHES, [steps], self.train.raw)
        if not steps.n_steps:
            raise CannotCheck(f"no optimizer step is taken in {MAX_BATCHES} batches")
        return steps

    @cached_property
    def longest_trial(self) -> int:
        """The most steps that a trial takes where no budget is set: fewer for a model whose steps are dear."""

        def flops(learn: Learner) -> int:
            with FlopCounterMode(display=False) as counter:
                forward(learn)
            return 3 * counter.get_total_flops()

        return min(max(int(TRIAL_FLOPS / max(self.look(flops), 1)), MIN_STEPS), MAX_STEPS)

    @cached_property
    def rates(self) -> list[float]:
        """The rate at each step of a trial: the last fit's, squeezed to the trial's length."""
        n = self.longest_trial if self.budget is None else self.budget // MAX_TRIALS
        if n < 10:
            raise CannotCheck(f"trials need a budget of at least {10 * MAX_TRIALS} steps")
        if self.last_fit and (rates := self.last_fit.record.rates) and math.isfinite(sum(rates)):
            n = min(n, max(len(rates), MIN_STEPS))
            return [rates[i * len(rates) // n] for i in range(n)]
        if any(isinstance(cb, BaseSchedCB) for cb in self.cbs):  # how long it is to run is not known
            return [self.peak_rate * min((i + 1) / (0.3 * n), (n - i) / (0.7 * n), 1) for i in range(n)]
        return [self.peak_rate] * n

    @cached_property
    def peak_rate(self) -> float:
        """The highest rate of the last fit, or that which a fit would start with."""
        if self.last_fit and math.isfinite(peak := max(self.last_fit.record.rates, default=math.nan)):
            return peak
        groups = self.look(lambda learn: [float(g.get("lr") or 0) for g in getattr(learn.opt, "param_groups", ())])
        return max(groups, default=0.0) or self.bench.lr or self.learn.lr or 0.0

    def trial(
        self,
        rates: Sequence[float] | None = None,
        cbs: Sequence[Any] = (),
        prepare: Callable[[Learner], Any] | None = None,
        edit: Edit | None = None,
        loss: Loss | None = None,
        batches: list[Any] | None = None,
    ) -> Result:
        """Train from the starting weights as the fit did, but for what is given, and score the outcome.

        That is other `rates`, more `cbs`, `prepare(learn)` to change the model or the optimizer first, `edit(batch)`
        to change each batch, `loss(call)` in place of torch's loss, or other `batches` to train on.
        """
        rates = self.rates if rates is None else rates
        self.loader(training=True)
        if self.steps_taken + len(rates) > (MAX_TRIALS * self.longest_trial if self.budget is None else self.budget):
            raise CannotCheck("the budget is spent")
        self.steps_taken += len(rates)
        cbs = [Remedy(prepare, edit), *cbs, *([_OtherLoss(loss)] if loss else [])]
        weights, losses = self.bench.train(self.start, rates, cbs, batches)
        return Result(self.score(weights, True, edit, loss), self.score(weights, False, edit, loss), losses, weights)

    @cached_property
    def control(self) -> Result:
        """A trial in which nothing is changed."""
        return self.trial()

    @cached_property
    def on_unseen(self) -> tuple[Result, list[Any]]:
        """A trial on three quarters of the training batches, and some of the others."""
        if not self.knows_start:
            raise CannotCheck(NO_START)
        batches = self.train.raw
        if len(batches) == 1:
            batches = [map_tensors(itemgetter(slice(i, None, 4)), batches[0]) for i in range(4)]
        kept = [batch for i, batch in enumerate(batches) if i % 4]
        return self.trial(batches=kept), some(batches[::4], self.longest_trial // 3)

    @cached_property
    def losses(self) -> list[float]:
        """The loss of each batch of the last fit or, before any, of the control."""
        if not self.last_fit:
            return self.control.losses
        return self.last_fit.record.losses + [math.nan] * ended_at_nan(self.learn)

    @cached_property
    def outcome(self) -> Result:
        """What came of the last fit or, before any, of the control."""
        if not self.last_fit:
            return self.control
        train, valid = (self.score(self.present, training) for training in (True, False))
        return Result(train, valid, self.losses, self.present)

    def prove(self, finding: Finding, margin: float, **remedy: Any) -> Finding | None:
        """The finding with its trial, if `trial(**remedy)` adds `margin` of skill to the control's and to the fit's."""
        if self.outcome.valid.error < 0.02:
            return None
        tried = self.trial(**remedy)
        if beats(tried, self.outcome, margin) and beats(tried, self.control, margin):
            return self.with_trial(finding, tried)
        return None

    def with_trial(self, finding: Finding, tried: Result) -> Finding:
        """The finding with the results of its remedy's trial and of the control."""
        finding = self.with_numbers(finding, tried.valid, self.control.valid)
        return replace(finding, gain=tried.valid.skill - self.outcome.valid.skill)

    def with_numbers(self, finding: Finding, remedied: object, control: object) -> Finding:
        """The finding with what its remedy's trial and the control came to."""
        data = "validation" if self.has_valid else "training"
        steps = f"{len(self.rates)} {'steps' if self.knows_start else 'more steps'}"
        text = f"After {steps} with the remedy, the {data} data had {remedied}; without it, {control}."
        return replace(finding, trial=text)

    def name_of(self, part: nn.Module | Tensor) -> str:
        """A name such as `body.0 (Conv2d)` for a module of the model, or for the one that holds a parameter."""
        holders = (m for m in self.model.modules() if m is part or any(p is part for p in own_parameters(m)))
        return labels_of(self.model, [next(holders, self.model)])[0]


def beats(new: Result, old: Result, margin: float) -> bool:
    """Whether `new` has `margin` more skill on held-out data, beyond chance, and fits the training data no worse.

    Near perfection there is no room for that. For a margin under 0.05, two thirds of the error will do as well.
    """
    gain = new.valid.skill - old.valid.skill
    has_less_error = gain >= 0 and new.valid.skill > 0.1 and old.valid.error > 1.5 * new.valid.error + 0.02
    is_better = gain > margin + old.valid.noise or (margin < 0.05 and has_less_error)
    return is_better and new.train.skill >= old.train.skill - 0.01


def best_of(findings: Iterable[Finding | None]) -> Finding | None:
    """The finding whose remedy gained most."""
    return max(filter(None, findings), key=lambda finding: finding.gain or 0, default=None)


def are_finite(weights: Weights) -> bool:
    """Whether no weight is NaN. A mask may rightly be infinite."""
    return not any(t.isnan().any() for t in tensors_in(weights))


class _OtherLoss(Callback):
    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def around_forward(self, learn: Learner) -> Around:
        calls: list[Call] = []
        with Calls(lambda call: calls.append(call) if call.is_loss else None):
            yield
        learn.loss = self.loss(calls[0]).mean()
