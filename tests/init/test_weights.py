import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from miniai.init import get_model, init_orthogonal, init_weights
from tests.helpers import assert_same_weights


@pytest.mark.parametrize("kind", [nn.Conv1d, nn.Conv2d, nn.Conv3d])
def test_init_weights_is_torchs_kaiming_normal(kind):
    layer = kind(4, 8, 3)
    expected = copy.deepcopy(layer)
    torch.manual_seed(1)
    nn.init.kaiming_normal_(expected.weight, a=0.1)
    torch.manual_seed(1)
    init_weights(layer, leaky=0.1)
    assert_same_weights(layer, expected)


def test_init_weights_leaves_other_layers_alone_and_reaches_through_weight_norm():
    model = nn.Sequential(weight_norm(nn.Conv2d(64, 64, 3)), nn.BatchNorm2d(64), nn.Linear(4, 4))
    before = copy.deepcopy(model)
    model.apply(init_weights)
    assert model[0].weight.std().item() == pytest.approx(math.sqrt(2 / 576), rel=0.02)
    assert_same_weights(model[1:], before[1:])


@pytest.mark.parametrize("layer", [nn.Linear(9, 4), nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)])
def test_init_orthogonal(layer):
    strides = layer.weight.stride()
    init_orthogonal(layer, gain=2.0)
    rows = layer.weight.flatten(1)
    torch.testing.assert_close(rows @ rows.T, 4 * torch.eye(4))
    assert not layer.bias.any() and layer.weight.stride() == strides


def test_get_model():
    model = get_model(norm=nn.BatchNorm2d).cpu()
    assert model(torch.rand(2, 1, 28, 28)).shape == (2, 10)
    assert [block[0].out_channels for block in model[:-1]] == [8, 16, 32, 64, 10]
    assert [len(block) for block in model[:-1]] == [3, 3, 3, 3, 1]
    assert [block[0].in_channels for block in get_model(nfs=[3, 5])[:-1]] == [3, 5]
