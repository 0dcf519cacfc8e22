import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

from miniai.accel import MixedPrecision
from miniai.callbacks import FreezeCB, GradAccumCB, GradClipCB, GradHookCB
from miniai.learner import CancelBatchException, CancelEpochException, Learner, MomentumLearner
from miniai.sgd import BatchSchedCB
from tests.helpers import On, assert_same_weights, blob_loaders, blobs, in_batches, loaders, mlp, plain_fit, raising


def unit_gradient_learner(n_batches, *cbs):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return Learner(model, loaders([(torch.ones(2, 1),)] * n_batches), torch.mean, lr=1.0, cbs=cbs)


def test_a_short_last_window_is_a_whole_step():
    learn = unit_gradient_learner(6, GradAccumCB(4))
    learn.fit()
    assert learn.model.weight == -2


def test_schedules_count_optimizer_steps():
    schedule = BatchSchedCB(partial(optim.lr_scheduler.ExponentialLR, gamma=0.9))
    learn = unit_gradient_learner(10, GradAccumCB(4), schedule)
    learn.fit(2)
    assert learn.n_steps == schedule.schedo.last_epoch == 6


@pytest.mark.parametrize("kind", [Learner, MomentumLearner])
@pytest.mark.parametrize("seed", range(5))
def test_accumulating_uneven_batches_equals_joining_them(kind, seed):
    rng = random.Random(seed)
    n, sizes = rng.randint(1, 4), [rng.randint(1, 9) for _ in range(rng.randint(3, 11))]
    data, joined = blobs(sum(sizes)), [sum(sizes[i : i + n]) for i in range(0, len(sizes), n)]
    small = kind(mlp(), loaders(in_batches(data, sizes)), F.cross_entropy, cbs=[GradClipCB(0.7), GradAccumCB(n)])
    large = kind(mlp(), loaders(in_batches(data, joined)), F.cross_entropy, cbs=GradClipCB(0.7))
    small.fit(2)
    large.fit(2)
    assert_same_weights(small.model, large.model, 1e-6)


def test_a_batch_that_only_accumulates_skips_to_after_batch_and_the_rest_is_applied_before_after_epoch():
    log = []
    events = {"after_backward": "g", "after_step": "s", "after_batch": ".", "after_epoch": "E"}
    spy = On(**{event: lambda learn, mark=mark: log.append(mark) for event, mark in events.items()})
    unit_gradient_learner(4, GradAccumCB(3), spy).fit()
    assert "".join(log) == "..gs..gsE"


@pytest.mark.parametrize(("cancel", "at", "weight"), [(CancelBatchException, 0, -2), (CancelEpochException, 3, -1)])
def test_a_cancel_does_not_spoil_a_window(cancel, at, weight):
    learn = unit_gradient_learner(5, GradAccumCB(2), On(after_loss=raising(cancel, lambda learn: learn.iter == at)))
    learn.fit()
    assert learn.model.weight == weight and not learn.accumulating


def test_clipping_equals_torchs():
    learn, model = Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=GradClipCB(0.1)), mlp()
    learn.fit()
    opt = optim.SGD(model.parameters(), 0.1)
    opt.register_step_pre_hook(lambda *args: (nn.utils.clip_grad_norm_(model.parameters(), 0.1), None)[1])
    assert_same_weights(learn.model, plain_fit(model, blob_loaders(), opt))


def test_a_gradient_hook_zeroes_the_biases_and_goes_with_the_fit():
    learn, start = Learner(mlp(), blob_loaders(), F.cross_entropy), mlp()
    learn.fit(cbs=GradHookCB(torch.Tensor.zero_, "*bias"))
    assert [torch.equal(a, b) for a, b in zip(learn.model.parameters(), start.parameters())] == [False, True] * 2
    learn.fit()
    assert not torch.equal(learn.model[0].bias, start[0].bias)


@pytest.mark.parametrize(
    ("cbs", "tolerance"), [([], 0.0), ([MixedPrecision(dtype=torch.float16, init_scale=256)], 1e-3)]
)
def test_a_gradient_hook_clamps_a_modules_unscaled_output_gradient(cbs, tolerance):
    clamp = partial(torch.clamp, min=-0.002, max=0.002)
    learn, model = Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=[GradHookCB(clamp, "0"), *cbs]), mlp()
    learn.fit()
    model[0].register_forward_hook(lambda m, x, y: (y.requires_grad and y.register_hook(clamp), None)[1])
    assert_same_weights(learn.model, plain_fit(model, blob_loaders(), optim.SGD(model.parameters(), 0.1)), tolerance)


@pytest.mark.parametrize("cb", [GradHookCB(torch.neg, "head"), FreezeCB("head")])
def test_an_unknown_name_lists_the_known_ones(cb):
    with pytest.raises(ValueError, match=r"named 'head'\. It has 0, 1, 2"):
        Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=cb).fit()


@pytest.mark.parametrize("by_name", [False, True])
def test_frozen_layers_keep_their_weights_and_running_statistics(by_name):
    model, start = mlp(norm=True), mlp(norm=True)
    model[0].bias.requires_grad_(False)
    freeze = FreezeCB("[01]" if by_name else model[:2])
    Learner(model, blob_loaders(), F.cross_entropy, cbs=freeze, opt_func=optim.AdamW).fit(2)
    assert_same_weights(model[:2], start[:2])
    assert not torch.equal(model[-1].weight, start[-1].weight)
    assert [p.requires_grad for p in model[:2].parameters()] == [True, False, True, True]
