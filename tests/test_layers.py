import pytest
import torch
import torch.nn.functional as F

from miniai.layers import AdaptiveConcatPool2d, DropBlock2d, Flatten, GeneralRelu, conv_block


@pytest.mark.parametrize(
    ("settings", "values", "slopes"),
    [
        ({}, [0, 1, 9], [0, 1, 1]),
        ({"sub": 0.4}, [-0.4, 0.6, 8.6], [0, 1, 1]),
        ({"maxv": 6}, [0, 1, 6], [0, 1, 0]),
        ({"leak": 0.1, "sub": 0.4, "maxv": 6}, [-0.6, 0.6, 6], [0.1, 1, 0]),
        ({"leak": 0.0, "sub": 2}, [-2, -1, 7], [0, 1, 1]),
    ],
)
def test_general_relu_forward_and_backward(settings, values, slopes):
    x = torch.tensor([-2.0, 1, 9], requires_grad=True)
    y = GeneralRelu(**settings)(x)
    y.sum().backward()
    assert y.tolist() == pytest.approx(values) and x.grad.tolist() == pytest.approx(slopes)
    assert x.tolist() == [-2, 1, 9]


def test_flatten_pool_and_block():
    x = torch.arange(8.0).view(1, 2, 2, 2).to(memory_format=torch.channels_last)
    assert Flatten()(x).tolist() == [list(range(8))]
    assert Flatten()(AdaptiveConcatPool2d()(x)).tolist() == [[1.5, 5.5, 3, 7]]
    assert conv_block(1, 4)(torch.randn(2, 1, 28, 28)).shape == (2, 4, 13, 13)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("block", "height", "width"), [(1, 9, 9), (3, 9, 7), (4, 9, 9), (3, 2, 2), (5, 1, 12)])
def test_dropblock_drops_whole_blocks_and_keeps_the_mean(block, height, width, dtype):
    x = torch.ones(64, 32, height, width, dtype=dtype)
    y = DropBlock2d(0.5, block)(x)
    assert y.dtype == dtype and len(y.unique()) == 2 and y.min() == 0 and (x == 1).all()
    assert y.float().mean().item() == pytest.approx(1, abs=0.01)
    dropped, size = (y == 0).float().flatten(0, 1)[:, None], (min(block, height), min(block, width))
    whole_blocks = (F.avg_pool2d(dropped, size, stride=1) > 0.999).float()
    assert torch.equal(F.conv_transpose2d(whole_blocks, torch.ones(1, 1, *size)) > 0, dropped > 0)
    assert not torch.equal(y[0], y[1])


def test_dropblock_drops_about_its_share_and_only_in_training():
    x, layer = torch.ones(64, 16, 14, 14), DropBlock2d(0.1, 3)
    assert (layer(x) == 0).float().mean().item() == pytest.approx(0.1, abs=0.01)
    assert layer.eval()(x) is x
    assert not DropBlock2d(1.0, 14)(x).any()


@pytest.mark.parametrize(("args", "shape"), [((1.5, 3), (1, 1, 4, 4)), ((0.1, 0), (1, 1, 4, 4)), ((0.1, 3), (4, 4))])
def test_dropblock_refuses_bad_input(args, shape):
    with pytest.raises(ValueError, match="DropBlock2d got"):
        DropBlock2d(*args)(torch.ones(shape))
