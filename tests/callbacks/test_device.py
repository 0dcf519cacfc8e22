import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.learner import DeviceCB, Learner, MetricsCB
from tests.helpers import assert_same_weights, blob_loaders, loaders, mlp, needs_cuda


def test_model_loss_batch_and_optimizer_state_move():
    loss_func = nn.CrossEntropyLoss(weight=torch.ones(3))
    learn = Learner(mlp(), blob_loaders(), loss_func, cbs=DeviceCB("meta"), opt_func=torch.optim.Adagrad)
    torch.__future__.set_swap_module_params_on_conversion(True)  # only so do parameters keep their identity on meta
    try:
        learn.fit(train=False)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    state = learn.opt.state[learn.model[0].weight]["sum"]
    assert all(t.is_meta for t in (learn.model[0].weight, loss_func.weight, *learn.batch, learn.loss, state))


def test_a_move_that_would_leave_the_optimizer_behind_is_refused():
    with pytest.raises(ValueError, match=r"replaced its parameters.*model.to\('meta'\)"):
        Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=DeviceCB("meta")).fit()


def test_channels_last_changes_the_layout_and_not_the_result():
    batches, learners = [(torch.randn(4, 3, 5, 5), torch.arange(4))] * 3, []
    for channels_last in (False, True):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten())
        learners.append(Learner(model, loaders(batches), F.cross_entropy, cbs=DeviceCB("cpu", channels_last)))
        learners[-1].fit()
    assert model[0].weight.stride(1) == learners[1].batch[0].stride(1) == 1
    assert_same_weights(learners[0].model, model, 1e-5)


@needs_cuda
def test_cuda_gives_the_cpus_result():
    losses = []
    for device in ("cpu", "cuda"):
        Learner(mlp(), blob_loaders(), F.cross_entropy, cbs=[metrics := MetricsCB(), DeviceCB(device)]).fit(2)
        losses.append([row["loss"] for row in metrics.history])
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-4)
