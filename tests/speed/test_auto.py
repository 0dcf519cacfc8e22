"""The choice of settings, on a clock that the tests control."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from miniai import *  # noqa: F403
from miniai.speed import trials
from miniai.state import rng_state
from tests.callbacks.test_resuming import stop
from tests.helpers import On, assert_same_weights, loaders
from tests.test_contract import assert_same, comparable

# ruff: noqa: F405

FAST = SpeedSettings(channels_last=True, precision="bfloat16", fused=True)


@pytest.fixture
def speeds(monkeypatch):
    """How many times as fast each setting makes a step of one second. The steps themselves are real."""
    factors, run, now = {}, trials._run, [0.0]

    def timed(learn, batch, settings, to_beat):
        trial = run(learn, batch, settings, 0)
        trial.seconds = 1.0
        for name, factor in factors.items():
            trial.seconds /= factor if getattr(settings, name) else 1
        trial.optimizer_seconds = trial.seconds / 2
        now[0] += 2 * trial.seconds
        return trial

    monkeypatch.setattr(trials, "_run", timed)
    monkeypatch.setattr(trials, "_cpu_has_fast_bf16", lambda: True)
    monkeypatch.setattr(trials, "time", type("Clock", (), {"perf_counter": staticmethod(lambda: now[0])}))
    return factors


class Apply(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f = f

    def forward(self, x):
        return self.f(x)


def learner(*cbs, flatten=lambda x: x.flatten(1), opt_func=optim.AdamW):
    set_seed(0)
    x, y = torch.rand(48, 2, 6, 6), torch.arange(48) % 3
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(0.2), Apply(flatten), nn.Linear(64, 3)
    dls = DataLoaders.from_tensors((x[:40], y[:40]), (x[40:], y[40:]), 8)
    return Learner(nn.Sequential(*layers), dls, F.cross_entropy, 0.01, [MetricsCB(accuracy), *cbs], opt_func)


@pytest.mark.parametrize("others", [list, lambda: [LSUVCB(), GradAccumCB(2), EMACB(), MixUpCB(), OneCycleCB()]])
def test_the_fit_equals_one_with_the_plain_callbacks_that_it_names(speeds, others, capsys):
    speeds.update(channels_last=1.5, precision=2, fused=1.2)
    (auto := learner(*others(), cb := AutoSpeedCB(share=1))).fit(3)
    after = comparable(rng_state())
    named = [DeviceCB("cpu", channels_last=True), MixedPrecision(dtype=torch.bfloat16)]
    (plain := learner(*others(), *named, opt_func=fused(optim.AdamW))).fit(3)
    assert_same_weights(auto.model, plain.model)
    assert_same(after, comparable(rng_state()))
    out = capsys.readouterr().out
    assert cb.choice == FAST and out.count("AutoSpeedCB") == 1 and auto.cbs[-1] is cb
    assert "3.6 times as fast with DeviceCB(channels_last=True), MixedPrecision(dtype=torch.bfloat16), opt" in out


def test_where_nothing_is_faster_the_fit_keeps_its_bits_and_reads_no_batch_ahead(speeds):
    speeds.update(precision=0.5, channels_last=1.01)
    log, auto = [], learner(cb := AutoSpeedCB(share=1))
    auto.dls.train = (log.append("read") or batch for batch in list(auto.dls.train))
    auto.fit(cbs=On(after_step=lambda learn: learn.probing or log.append("step")))
    plain = learner()
    plain.dls.train = list(plain.dls.train)
    plain.fit()
    assert_same_weights(auto.model, plain.model)
    assert log == ["read", "step"] * 5 and cb.choice == SpeedSettings() and len(cb.trials) > 2


def short_of_memory(x):
    if x.dtype == torch.bfloat16:
        raise torch.OutOfMemoryError("out of memory")
    return x.flatten(1)


@pytest.mark.parametrize(
    ("flatten", "left", "reason"),
    [
        (lambda x: x.view(len(x), -1), {"channels_last": False}, "failed with RuntimeError: view size"),
        (short_of_memory, {"precision": None}, "failed with OutOfMemoryError"),
        (lambda x: (x.flatten(1) + 4096) - 4096, {"precision": None}, "its (loss|gradient) was"),
        (lambda x: x.as_strided((len(x), 64), (64, 1)), {"channels_last": False}, "its (loss|gradient) was"),
    ],
)
def test_a_setting_that_fails_or_strays_is_dropped(speeds, flatten, left, reason):
    speeds.update(channels_last=1.5, precision=2, fused=1.2)
    learner(cb := AutoSpeedCB(share=1), flatten=flatten).fit(3)
    assert cb.choice == replace(FAST, **left) and any(re.search(reason, trial.dropped) for trial in cb.trials)


@pytest.mark.parametrize(("share", "n_trials"), [(0.1, 1), (0.3, 2), (0.45, 3)])
def test_the_trials_keep_to_their_share(speeds, share, n_trials):
    learner(cb := AutoSpeedCB(share)).fit(3)
    assert len(cb.trials) == n_trials


def test_only_a_long_fit_tries_compiling(speeds, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    speeds.update(compiled=2)
    for n_epochs, compiled in [(100, False), (400, True)]:
        learner(cb := AutoSpeedCB(), SingleBatchCB()).fit(n_epochs)
        assert cb.choice.compiled == compiled


def test_threads_are_given_back(speeds, monkeypatch):
    monkeypatch.setattr(trials, "SMALL_STEP", 9)
    speeds.update(threads=2)
    seen = set()
    torch.set_num_threads(2)
    try:
        learner(AutoSpeedCB(1), On(after_epoch=lambda learn: learn.probing or seen.add(torch.get_num_threads()))).fit(3)
        assert seen == {1} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(("every", "at"), [(None, 7), (1, 9)])
def test_a_resumed_fit_keeps_the_choice_and_is_exact(speeds, every, at, tmp_path):
    def make(*cbs):
        return learner(EMACB(), AutoSpeedCB(share=1), *cbs)

    speeds.update(channels_last=1.5, precision=2, fused=1.2)
    (unbroken := make()).fit(3)
    stop(partial(make(CheckpointCB(tmp_path, every)).fit, 3), at)
    speeds.clear()  # another moment's timings would choose otherwise
    (resumed := make(CheckpointCB(tmp_path, every, resume=True))).fit(3)
    assert_same_weights(resumed.model, unbroken.model)
    assert resumed.cbs[2].choice == FAST and not resumed.cbs[2].trials


def test_a_mistake_in_the_step_is_the_fits_own_error():
    learn = learner(AutoSpeedCB(share=1))
    learn.dls = loaders([(x, y + 5) for x, y in learn.dls.train])
    with pytest.raises(IndexError, match="at least 8 outputs"):
        learn.fit(3)


class WarmingLoss:
    def __init__(self):
        self.n = 0

    def __call__(self, preds, y):
        self.n += 1
        return F.cross_entropy(preds, y) + self.n / 100 * preds.square().mean()


class Counting(Learner):
    def get_loss(self):
        self.counts += torch.bincount(self.batch[1], minlength=3)
        self.loss = F.cross_entropy(self.preds, self.batch[1], weight=1 / self.counts)


def with_state_elsewhere(kind):
    learn = learner()
    if kind == "a parameter outside the model":
        scale = nn.Parameter(torch.ones(()))
        learn.loss_func = lambda preds, y: F.cross_entropy(preds * scale, y)
        learn.opt_func = lambda params, lr: optim.RMSprop([*params, scale], lr)
    elif kind == "one optimizer for all fits":
        opt = optim.RMSprop(learn.model.parameters(), 0.01)
        learn.opt_func = lambda params, lr: opt
    elif kind == "a loss that counts":
        learn.loss_func = WarmingLoss()
    elif kind == "a learner that counts":
        learn = Counting(learn.model, learn.dls, lr=0.01)
        learn.counts = torch.ones(3)
    else:
        learn.model[-1] = nn.LazyLinear(3)
    return learn


ELSEWHERE = [
    "a parameter outside the model",
    "one optimizer for all fits",
    "a loss that counts",
    "a learner that counts",
]


@pytest.mark.parametrize("kind", [*ELSEWHERE, "a lazy layer"])
def test_trials_leave_no_trace_in_state_outside_the_model(speeds, kind):
    (auto := with_state_elsewhere(kind)).fit(2, cbs=(cb := AutoSpeedCB(share=1)))
    (plain := with_state_elsewhere(kind)).fit(2)
    assert len(cb.trials) > 1 and cb.choice == SpeedSettings()
    assert_same_weights(auto.model, plain.model)


@pytest.mark.parametrize("kind", ELSEWHERE)
@pytest.mark.parametrize("probe", [Learner.profile, Learner.lr_find, Learner.diagnose])
def test_nor_do_the_probes_that_train(kind, probe):
    probe(probed := with_state_elsewhere(kind))
    probed.fit(2)
    (plain := with_state_elsewhere(kind)).fit(2)
    assert_same_weights(probed.model, plain.model)


def test_the_users_callbacks_hear_of_one_fit_and_of_its_batches_only(speeds):
    events = [f"{when}_{what}" for when in ("before", "after", "cleanup") for what in ("fit", "epoch")]

    def heard(*cbs):
        names = []
        listener = On(**{name: lambda learn, name=name: names.append(name) for name in [*events, "after_batch"]})
        learner(listener, *cbs).fit(2)
        return names

    assert heard(cb := AutoSpeedCB(share=1)) == heard() and len(cb.trials) > 1


def test_transforms_get_the_chosen_layout_and_the_weights_get_their_own_back(speeds):
    speeds.update(channels_last=2)
    noise = BatchTransformCB(lambda batch: (batch[0] + 1e-3 * torch.randn_like(batch[0]), batch[1]))
    (auto := learner(DeviceCB("cpu"), noise, AutoSpeedCB(share=1))).fit(2)
    (plain := learner(DeviceCB("cpu", channels_last=True), noise)).fit(2)
    assert_same_weights(auto.model, plain.model)
    weight = auto.model[0].weight
    assert weight.is_contiguous() and auto.opt.state[weight]["exp_avg"].is_contiguous()


def test_a_step_that_sets_no_predictions_trains_in_lower_precision(speeds):
    speeds.update(precision=2)

    class OnlyLoss(TrainCB):
        def predict(self, learn):
            pass

        def get_loss(self, learn):
            learn.loss = F.cross_entropy(learn.model(learn.batch[0]), learn.batch[1])

    learn = learner()
    learn.cbs = [OnlyLoss(), cb := AutoSpeedCB(share=1)]
    learn.fit(2)
    assert cb.choice.precision and learn.n_steps == 10


def test_profile_refuses_what_it_could_not_undo_and_leaves_a_schedule_out():
    with pytest.raises(ValueError, match="lazy"):
        with_state_elsewhere("a lazy layer").profile()
    learn = learner(OneCycleCB(total_steps=10))
    assert learn.profile().n_batches == 50
    learn.dls = loaders(iter(learn.dls.train))
    with pytest.raises(ValueError, match="`dl=`"):
        learn.profile()


def test_a_fit_of_few_large_batches_is_timed_on_a_part_of_one(speeds):
    speeds.update(channels_last=2, threads=2)
    sizes = []
    learn = learner(On(after_backward=lambda learn: learn.probing and sizes.append(learn.n_samples)))
    learn.dls = loaders([(torch.rand(200, 2, 6, 6), torch.arange(200) % 3)] * 20)
    learn.fit(cbs=(cb := AutoSpeedCB()))
    assert cb.choice == SpeedSettings(channels_last=True) and set(sizes) == {20}


@pytest.mark.parametrize(("n_batches", "gain", "is_kept"), [(20, 1.0, True), (20, 0.9, False), (300, 1.0, False)])
def test_a_layout_that_ties_is_kept_only_on_a_part_of_a_batch(speeds, n_batches, gain, is_kept):
    speeds.update(channels_last=gain)
    batch = torch.rand(200, 2, 6, 6), torch.arange(200) % 3
    assert trials.fastest(trials.run_trials(learner(), batch, n_batches, 0.05)).settings.channels_last == is_kept
