from pathlib import Path

import pytest
import torch
import torchvision

from miniai.baselines.adapt import build_model, load_weights, read_weights, starting_weights
from miniai.baselines.config import Config, InputError
from miniai.baselines.models import MODELS, speednet

RESNET18 = Config(model="torchvision.models.resnet18")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 64, 64), (3, 17, 45)])
def test_our_models_take_any_images_and_classes(name, shape):
    model = build_model(Config(model=name), shape, 7)
    assert model.training and model(torch.randn(2, *shape)).shape == (2, 7)


def test_images_too_small_for_the_model_are_named():
    with pytest.raises(InputError, match=r"data\.size"):
        build_model(Config(), (1, 7, 7), 2)


def test_colour_weights_with_another_head_give_the_same_features_on_grey_images():
    pretrained = torchvision.models.resnet18().eval()
    torch.save(pretrained.state_dict(), "pretrained.pt")
    model = build_model(RESNET18, (1, 32, 32), 3).eval()
    load_weights(model, read_weights(Path("pretrained.pt")), 3)
    x = torch.randn(2, 1, 32, 32)
    assert model(x).shape == (2, 3)
    model.fc = pretrained.fc = torch.nn.Identity()
    torch.testing.assert_close(model(x), pretrained(x.expand(-1, 3, -1, -1)), rtol=1e-4, atol=1e-4)


def test_a_convolution_as_the_head_is_replaced():
    model = build_model(Config(model="torchvision.models.squeezenet1_1"), (3, 32, 32), 4)
    assert model(torch.randn(2, 3, 32, 32)).shape == (2, 4)


def test_weights_of_another_model_or_a_damaged_file_are_refused():
    torch.save(build_model(Config(model_args={"widths": [4]}), (1, 28, 28), 2).state_dict(), "other.pt")
    Path("cut.pt").write_bytes(Path("other.pt").read_bytes()[:500])
    model = build_model(Config(), (1, 28, 28), 2)
    for name, cause in (("other.pt", "another model"), ("cut.pt", "damaged"), ("tiny.toml", "damaged")):
        with pytest.raises(InputError, match=cause):
            load_weights(model, read_weights(Path(name)), 2)


def test_googlenet_is_rebuilt_as_torchvision_makes_it_for_its_weights(monkeypatch):
    published = torchvision.models.googlenet(init_weights=False).state_dict()
    monkeypatch.setattr(torchvision.models.GoogLeNet_Weights, "get_state_dict", lambda *_, **__: published)
    config = Config(model="torchvision.models.googlenet", model_args={"weights": "DEFAULT"})
    model, x = build_model(config, (3, 32, 32), 1000).eval(), torch.randn(2, 3, 32, 32)
    load_weights(model, starting_weights(config, (3, 32, 32), 1000), 1000)
    assert torch.equal(model(x), torchvision.models.googlenet(weights="DEFAULT").eval()(x))


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 15, 15), (3, 8, 8), (1, 14, 24), (1, 9, 23)])
def test_speednet_has_maps_of_one_size_with_and_without_padding_odd_ones(shape):
    padded, unpadded = (speednet(shape, 5, (4, 4, 4), pad_odd=pad_odd) for pad_odd in (True, False))
    x = torch.randn(2, *shape)
    assert all(padded[:n](x).shape == unpadded[:n](x).shape for n in range(1, 7))
    assert (unpadded[2].down[0].padding == (0, 0)) == all(side // 4 % 2 for side in shape[1:])


@pytest.mark.parametrize(("shape", "n_cells"), [((1, 28, 28), 9), ((3, 8, 8), 1), ((3, 32, 56), 6), ((3, 224, 224), 9)])
def test_speednets_hidden_layer_reads_a_grid_of_at_most_nine_cells(shape, n_cells):
    model = speednet(shape, 5, (4, 4, 6), pad_odd=False, hidden=7)
    assert model(torch.randn(2, *shape)).shape == (2, 5)
    assert model[3][2].weight.shape == (7, 6 * n_cells) and not model[2].branch


def test_with_dirac_the_first_filters_of_a_stage_pass_their_input_on():
    convolution, x = speednet((3, 16, 16), 5, (4, 8), dirac=True)[1].down[0], torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(convolution(x)[:, :4], x)
    assert convolution.weight[4:].count_nonzero() == convolution.weight[4:].numel()
