import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.resnet import ResBlock


def test_a_block_equals_its_formula():
    block, x = ResBlock(2, 4, stride=2), torch.randn(3, 2, 7, 7)
    w = block.state_dict()

    def act(t):
        return F.leaky_relu(t, 0.1) - 0.4

    hidden = act(F.conv2d(x, w["convs.0.0.weight"], w["convs.0.0.bias"], 1, 1))
    branch = F.conv2d(hidden, w["convs.1.0.weight"], w["convs.1.0.bias"], 2, 1)
    shortcut = F.conv2d(F.avg_pool2d(x, 2, ceil_mode=True), w["idconv.0.weight"], w["idconv.0.bias"])
    torch.testing.assert_close(block(x), act(branch + shortcut))


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("ks", [1, 3, 5])
def test_both_paths_agree_at_every_size(stride, ks):
    block = ResBlock(2, 2, stride, ks, nn.ReLU, nn.BatchNorm2d)
    for size in range(1, 9):
        assert block(torch.randn(2, 2, size, size + 1)).shape == (2, 2, -(-size // stride), -(-(size + 1) // stride))
    assert not list(block.idconv.parameters())


def test_an_even_kernel_is_refused():
    with pytest.raises(ValueError, match="odd ks"):
        ResBlock(2, 2, ks=2)
