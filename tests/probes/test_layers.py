import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence

from miniai.accel import MixedPrecision
from miniai.augment import MixUpCB
from miniai.learner import Learner, TrainCB
from miniai.probes import summary
from tests.helpers import assert_same_weights, blob_loaders, loaders, mlp


def n_params(model):
    return sum(p.numel() for p in model.parameters())


class Tangle(nn.Module):
    """Layers out of order, used twice, tied and unused, with a parameter and a product of its own."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2)
        self.tied, self.twice = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.twice.weight
        self.conv = nn.Conv1d(2, 3, 5).requires_grad_(False)
        self.query = nn.Parameter(torch.ones(1, 4))

    def forward(self, x, scale=1):
        h = self.tied(self.twice(self.twice(self.conv(x))))
        return h * scale, h @ self.twice(self.query.expand(2, 4)).T


def test_worked_values():
    model = Tangle()
    result = summary(model, torch.ones(7, 2, 8), scale=2)
    h = (7, 3, 4)
    assert [tuple(vars(row).values()) for row in result.rows] == [
        ("(model)", "Tangle", (7, 2, 8), (h, (7, 3, 2)), 4, 4, 2 * 21 * 4 * 2),
        ("conv", "Conv1d", (7, 2, 8), h, 33, 0, 2 * 84 * 10),
        ("twice", "Linear", h, h, 20, 20, 2 * 21 * 16),
        ("twice", "Linear", h, h, 0, 0, 2 * 21 * 16),
        ("tied", "Linear", h, h, 4, 4, 2 * 21 * 16),
        ("twice", "Linear", (2, 4), (2, 4), 0, 0, 2 * 2 * 16),
        ("unused", "Linear", None, None, 6, 6, 0),
    ]
    assert (result.params, result.trainable) == (n_params(model), n_params(model) - 33)


def test_an_lstm_plain_and_packed():
    model = nn.LSTM(4, 8, num_layers=2)
    per_token = 2 * 4 * 8 * (4 + 8) + 2 * 4 * 8 * (8 + 8)
    (row,) = summary(model, torch.ones(5, 3, 4)).rows
    assert (row.output, row.params, row.flops) == (((5, 3, 8), ((2, 3, 8), (2, 3, 8))), 1024, 15 * per_token)
    assert summary(model, pack_sequence([torch.ones(5, 4), torch.ones(2, 4)])).flops == 7 * per_token
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_a_transformer_layer():
    batch, tokens, width, hidden = 2, 5, 16, 32
    model = nn.TransformerEncoderLayer(width, 2, hidden, batch_first=True)
    result = summary(model, torch.ones(batch, tokens, width))
    assert result.flops == 2 * batch * tokens * (4 * width**2 + 2 * tokens * width + 2 * width * hidden)
    assert result.params == n_params(model)
    assert all(row.output for row in result.rows)
    assert torch.backends.mha.get_fastpath_enabled()


def test_resnet18():
    from torchvision.models import ResNet18_Weights, resnet18

    model, x, published = resnet18(), torch.ones(1, 3, 224, 224), ResNet18_Weights.DEFAULT.meta
    whole, short = summary(model, x), summary(model, x, depth=1)
    assert whole.params == short.params == published["num_params"]
    assert round(whole.flops / 2e9, 3) == round(short.flops / 2e9, 3) == published["_ops"]
    assert [row.name for row in short.rows] == [name for name, _ in model.named_children()]


def test_ssd300():
    from torchvision.models.detection import SSD300_VGG16_Weights, ssd300_vgg16

    model, published = ssd300_vgg16(weights_backbone=None), SSD300_VGG16_Weights.DEFAULT.meta
    result = summary(model, [torch.rand(3, 300, 300)], depth=2)
    assert (result.params, round(result.flops / 2e9, 3)) == (published["num_params"], published["_ops"])
    rows = {row.name: row for row in result.rows}
    assert rows["head.regression_head"].output == (1, 8732, 4)
    assert rows["backbone.extra.0"].output == (1, 1024, 19, 19)
    assert model.training


def test_weight_norm_and_lazy_layers():
    model = nn.Sequential(nn.LazyLinear(3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)))
    rows = summary(model, torch.ones(1, 5)).rows
    assert [(row.name, row.params, row.trainable) for row in rows] == [("0", 18, 18), ("1", 10, 10)]
    assert all(p.requires_grad for p in model.parameters())


def test_a_model_and_its_input_are_left_alone_also_after_an_error():
    model, x = nn.Sequential(nn.ReLU(inplace=True), mlp(norm=True)), -torch.ones(4, 6)
    summary(model, x)
    with pytest.raises(RuntimeError, match="shapes"):
        summary(model, torch.ones(4, 5))
    assert_same_weights(model[1], mlp(norm=True))
    assert (x == -1).all() and all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    assert not torch.nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("valid", [True, False])
def test_a_learner_prints_once(capsys, valid):
    dls = blob_loaders()
    dls.valid = [(torch.ones(5, 6), torch.zeros(5).long())] if valid else None
    learn = Learner(mlp(), dls, F.cross_entropy, cbs=[MixUpCB(), MixedPrecision()])
    result = summary(learn)
    summary(learn, show=False)
    assert result.rows[-1].output == (5 if valid else 16, 3)
    assert capsys.readouterr().out == f"{result}\n"
    assert f"{2 * (6 * 16 + 16 * 3)} a sample" in str(result)


def test_a_learner_with_two_inputs():
    batch = torch.ones(4, 2), torch.ones(4, 3), torch.ones(4, 1)
    (row,) = summary(Learner(nn.Bilinear(2, 3, 1), loaders([batch]), cbs=TrainCB(n_inp=2))).rows
    assert row.input == ((4, 2), (4, 3))


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>$x$</b>", nn.ReLU())
    result = summary(model, torch.ones(1))
    assert "<b>$x$</b>" in str(result)
    assert "&lt;b&gt;$x$&lt;/b&gt;</code>" in result._repr_html_()


def test_errors():
    with pytest.raises(TypeError, match="its inputs"):
        summary(mlp())
    with pytest.raises(ValueError, match="depth=0"):
        summary(mlp(), torch.ones(1, 6), depth=0)
