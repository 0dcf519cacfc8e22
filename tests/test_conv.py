import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.conv import collate_device, conv, def_device


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, [nn.Conv2d, nn.ReLU]),
        ({"act": True}, [nn.Conv2d, nn.ReLU]),
        ({"act": None}, [nn.Conv2d]),
        ({"act": nn.Tanh()}, [nn.Conv2d, nn.Tanh]),
        ({"act": nn.GELU, "norm": nn.BatchNorm2d}, [nn.Conv2d, nn.BatchNorm2d, nn.GELU]),
        ({"act": False, "norm": nn.BatchNorm2d}, [nn.Conv2d, nn.BatchNorm2d]),
    ],
)
def test_the_parts_of_a_block(options, kinds):
    block = conv(2, 4, **options)
    assert list(map(type, block)) == kinds
    assert block[0].bias is not None


def test_the_bare_convolution_is_strided_and_padded():
    layer, x = conv(2, 4, 5, act=False, bias=False), torch.randn(3, 2, 7, 7)
    assert type(layer) is nn.Conv2d
    assert torch.equal(layer(x), F.conv2d(x, layer.weight, stride=2, padding=2))


@pytest.mark.parametrize("act", [F.relu, "relu", lambda: 3])
def test_an_activation_that_is_no_module_is_refused(act):
    with pytest.raises(TypeError, match="Pass a module or a factory"):
        conv(1, 1, act=act)


def test_collate_device():
    x, y = collate_device([(torch.zeros(2), 0), (torch.ones(2), 1)])
    assert (x.tolist(), y.tolist(), x.device.type) == ([[0, 0], [1, 1]], [0, 1], def_device)
