"""The stock step against the optimizer's own methods."""

import random
from functools import partial, wraps

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from miniai.callbacks import shortcuts
from miniai.learner import Learner
from miniai.sgd import OneCycleCB, fused
from tests.helpers import On, assert_same_weights, blob_loaders, mlp, needs_cuda, plain_fit


@pytest.fixture
def torchs_steps(monkeypatch):
    """A list that grows by one whenever torch's own Adam step runs on a group."""
    calls, original = [], optim.AdamW._init_group
    monkeypatch.setattr(optim.AdamW, "_init_group", lambda *args: calls.append(1) or original(*args))
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
@pytest.mark.parametrize("seed", range(30))
def test_any_settings_and_missing_gradients_give_torchs_bits(seed, device):
    def run(step, zero_grad):
        choose = random.Random(seed).choice
        torch.manual_seed(seed)
        dtypes = [torch.float32] * 9 + [torch.float64]
        parameters = [nn.Parameter(torch.randn(3, n, dtype=choose(dtypes), device=device)) for n in range(1, 7)]
        groups = [
            {"params": part, "weight_decay": choose([0, 0.1]), "maximize": choose([False, True]), "eps": 1e-3}
            for part in (parameters[:2], parameters[2:])
        ]
        lr = choose([0.1, 0.1, 0.1, torch.tensor(0.1)])
        opt = choose([optim.Adam, optim.AdamW])(groups, lr, amsgrad=choose([False] * 4 + [True]), fused=True)
        for _ in range(8):
            for parameter in parameters:
                if choose([True, True, False]):
                    (parameter * torch.randn_like(parameter)).sum().backward()
            opt.param_groups[0]["betas"] = choose([0.5, 0.9]), 0.99
            step(opt)
            zero_grad(opt)
        return parameters, opt.state_dict()["state"]

    expected = run(lambda opt: opt.step(), lambda opt: opt.zero_grad())
    torch.testing.assert_close(run(shortcuts.step, shortcuts.zero_grad), expected, rtol=0, atol=0)


def test_a_scheduled_fit_takes_the_shortcut_after_its_first_step(torchs_steps):
    learn = Learner(mlp(), blob_loaders(), F.cross_entropy, 0.01, OneCycleCB(), fused(optim.AdamW))
    learn.fit(2)
    assert len(torchs_steps) == 1
    opt = optim.AdamW((model := mlp()).parameters(), fused=True)
    schedule = optim.lr_scheduler.OneCycleLR(opt, 0.01, total_steps=12)
    assert_same_weights(learn.model, plain_fit(model, learn.dls, opt, 2, after_step=schedule.step))


@pytest.mark.parametrize(("owner", "name"), [(optim.AdamW, "step"), (optim.Optimizer, "zero_grad")])
def test_a_patch_on_torchs_class_is_called(owner, name, monkeypatch):
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, wraps(method)(lambda self: calls.append(1) or method(self)))
    Learner(mlp(), blob_loaders(), F.cross_entropy, 0.01, OneCycleCB(), fused(optim.AdamW)).fit()
    assert len(calls) == 6


def test_torchs_zero_grad_is_known_for_what_it_is():
    assert shortcuts._may_skip(optim.SGD(mlp().parameters()).zero_grad, "Optimizer.zero_grad")


def patch(name, opt, note):
    method = getattr(opt, name)
    setattr(opt, name, wraps(method)(lambda: note() or method()))


def subclass(name, opt, note):
    base = type(opt)
    opt.__class__ = type("Own", (base,), {name: lambda self: note() or getattr(base, name)(self)})


WATCHERS = {
    "hook before": lambda opt, note: opt.register_step_pre_hook(note),
    "hook after": lambda opt, note: opt.register_step_post_hook(note),
    "global hook before": lambda opt, note: register_optimizer_step_pre_hook(note),
    "global hook after": lambda opt, note: register_optimizer_step_post_hook(note),
    "patched step": partial(patch, "step"),
    "patched zero_grad": partial(patch, "zero_grad"),
    "overridden zero_grad": partial(subclass, "zero_grad"),
    "overridden step": partial(subclass, "step"),
}


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", WATCHERS)
def test_whatever_watches_the_optimizer_sees_every_step(name, scheduled):
    calls, handles = [], []
    order = -1 if name.startswith("overridden") else 1  # before or after the schedule wraps the step
    watch = On(order, before_fit=lambda learn: handles.append(WATCHERS[name](learn.opt, lambda *_: calls.append(1))))
    try:
        Learner(
            mlp(), blob_loaders(), F.cross_entropy, 0.01, [watch, *[OneCycleCB()] * scheduled], fused(optim.AdamW)
        ).fit()
    finally:
        if handles[0]:
            handles[0].remove()
    assert len(calls) == 6
