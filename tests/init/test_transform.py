import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.init import BatchTransformCB
from miniai.learner import Learner
from tests.helpers import On, loaders


def inputs_seen(cb):
    batches, seen = [(torch.ones(2, 1), torch.ones(2, 1))], []
    watch = On(after_batch=lambda learn: seen.append(learn.batch[0][0].item()))
    Learner(nn.Linear(1, 1), loaders(batches, batches), F.mse_loss, cbs=[cb, watch]).fit()
    return seen


@pytest.mark.parametrize(("on", "expected"), [((), [5, 5]), ((False, True), [1, 5]), ((True, False), [5, 1])])
def test_it_transforms_the_chosen_passes(on, expected):
    assert inputs_seen(BatchTransformCB(lambda b: (b[0] * 5, b[1]), *on)) == expected


def test_a_modules_mode_is_left_alone():
    class ByMode(nn.Module):
        def forward(self, b):
            return b[0] + self.training, b[1]

    assert inputs_seen(BatchTransformCB(ByMode())) == [2, 2]


def test_a_forgotten_return_is_named():
    with pytest.raises(TypeError, match="returned None"):
        inputs_seen(BatchTransformCB(lambda b: None))
