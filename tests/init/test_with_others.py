"""LSUV beside the callbacks that it must not disturb."""

import copy

import pytest
import torch
import torch.nn.functional as F

from miniai.accel import MixedPrecision
from miniai.activations import ActivationStats, HooksCB
from miniai.callbacks import CheckpointCB, FreezeCB
from miniai.init import LSUVCB
from miniai.learner import Learner
from miniai.sgd import Muon, OneCycleCB
from tests.helpers import On, assert_same_weights, blob_loaders, mlp, raising


def learner(*cbs, **kw):
    return Learner(mlp(norm=True), blob_loaders(), F.cross_entropy, 0.05, cbs, **kw)


def test_statistics_and_hooks_have_one_entry_a_batch_from_the_initialised_model():
    calls, stats = [], ActivationStats(lambda m: isinstance(m, torch.nn.Linear))
    learner(stats, HooksCB(lambda *_: calls.append(1), on_valid=False), LSUVCB(needed_std=3.0)).fit()
    assert len(calls) == 4 * 6
    for hook in stats:
        assert len(hook.stats[1]) == 6 and hook.stats[1][0].item() == pytest.approx(3, abs=0.05)


def test_mixed_precision_gets_the_same_start():
    plain, mixed = learner(LSUVCB()), learner(MixedPrecision(dtype=torch.bfloat16), LSUVCB())
    for learn in (plain, mixed):
        torch.manual_seed(1)
        learn.fit(lr=0.0)
    torch.testing.assert_close(list(plain.model.parameters()), list(mixed.model.parameters()))
    assert mixed.preds.isfinite().all()


def test_layers_under_freeze_are_kept():
    learn = learner(LSUVCB(), FreezeCB("0"))
    learn.fit()
    assert_same_weights(learn.model[0], mlp()[0])


def test_loaded_weights_are_kept(tmp_path):
    trained, fresh = learner(), learner(LSUVCB())
    trained.fit()
    trained.save(tmp_path / "weights.pt")
    fresh.load(tmp_path / "weights.pt")
    expected = copy.deepcopy(list(fresh.model.parameters()))
    fresh.fit(lr=0.0)
    torch.testing.assert_close(list(fresh.model.parameters()), expected, rtol=0, atol=0)


def test_a_forced_run_resumes_bit_for_bit(tmp_path):
    def run(*cbs):
        learn = learner(LSUVCB(force=True), OneCycleCB(), *cbs, opt_func=Muon)
        learn.fit(2)
        return learn.model

    with pytest.raises(KeyboardInterrupt):
        run(CheckpointCB(tmp_path, every=2), On(after_batch=raising(KeyboardInterrupt(), lambda ln: ln.n_steps == 9)))
    assert_same_weights(run(CheckpointCB(tmp_path, every=2, resume=True)), run())
