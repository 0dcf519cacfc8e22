import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.callbacks import EMACB, CheckpointCB, SaveBestCB
from miniai.learner import Learner, MetricsCB
from tests.helpers import assert_same_weights, blob_loaders, loaders, mlp, plain_fit


def test_the_model_ends_with_the_warmed_up_average_of_an_undisturbed_run():
    learn = Learner(mlp(norm=True), blob_loaders(), F.cross_entropy, cbs=EMACB(0.5))
    learn.fit(3)
    model, states = mlp(norm=True), []

    def note():
        states.append({name: t.clone() for name, t in model.state_dict().items() if t.is_floating_point()})

    plain_fit(model, blob_loaders(), torch.optim.SGD(model.parameters(), 0.1), 3, after_step=note)
    average = states[0]
    for t, state in enumerate(states[1:], 1):
        decay = min(0.5, t / (t + 9))
        average = {name: decay * average[name] + (1 - decay) * state[name] for name in state}
    model.load_state_dict(average, strict=False)
    assert_same_weights(learn.model, model, 1e-6)


def test_the_average_of_bf16_weights_is_float32():
    model, ema = nn.Linear(1, 1).bfloat16(), EMACB()
    Learner(model, loaders([(torch.ones(1, 1).bfloat16(),)] * 30), torch.mean, lr=0.01, cbs=ema).fit()
    assert ema.average[0].dtype == torch.float32 and ema.average[0] != ema.average[0].bfloat16()


def test_what_is_saved_and_predicted_with_is_what_was_scored(tmp_path):
    metrics, best = MetricsCB(), SaveBestCB(tmp_path / "best.pt", restore=False)
    learn = Learner(
        mlp(norm=True), blob_loaders(), F.cross_entropy, cbs=[metrics, best, EMACB(), CheckpointCB(tmp_path)]
    )
    learn.fit(3)
    learn.save(tmp_path / "last.pt")
    last = metrics.history[-1]["loss"]
    assert F.cross_entropy(*learn.capture_preds()).item() == pytest.approx(last)
    for name, scored in [("best.pt", best.best), ("last.pt", last), ("", last)]:
        other = Learner(mlp(1, norm=True), blob_loaders(), F.cross_entropy)
        other.load(tmp_path / name)
        assert F.cross_entropy(*other.capture_preds()).item() == pytest.approx(scored)
