import pytest
import torch
import torch.nn.functional as F
from torch.optim import SGD

from miniai.training import Dataset, accuracy, fit, get_dls, report
from tests.helpers import assert_same_weights, blob_loaders, blobs, mlp, plain_fit

SCORES, LABELS = torch.tensor([[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 1]]), torch.tensor([0, 1, 2, 0])


def test_fit_is_the_plain_loop_and_scores_by_sample(capsys):
    dls, model, expected = blob_loaders(), mlp(norm=True), mlp(norm=True)
    loss, right = fit(2, model, F.cross_entropy, SGD(model.parameters(), 0.1), dls.train, dls.valid)
    assert_same_weights(model, plain_fit(expected, dls, SGD(expected.parameters(), 0.1), 2))
    x, y = blobs(40, seed=1)
    assert loss == pytest.approx(F.cross_entropy(model(x), y).item())
    assert right == pytest.approx((model(x).argmax(1) == y).sum().item() / 40)
    assert len(capsys.readouterr().out.splitlines()) == 2


def test_a_spent_generator_is_an_error():
    dls, model = blob_loaders(), mlp()
    with pytest.raises(ValueError, match="training loader gave no batches"):
        fit(2, model, F.cross_entropy, SGD(model.parameters(), 0.1), iter(dls.train), dls.valid)


@pytest.mark.parametrize("out", [SCORES, (SCORES, None), {"loss": torch.tensor(1.0), "logits": SCORES}])
def test_accuracy_finds_the_scores(out):
    assert accuracy(out, LABELS) == 0.75


def test_accuracy_finds_the_class_dimension():
    assert accuracy(SCORES[None], LABELS[None]) == accuracy(SCORES.T[None], LABELS[None]) == 0.75


def test_accuracy_does_not_flatter():
    assert accuracy(SCORES * torch.nan, LABELS * 0).isnan()
    for scores, labels in [(SCORES, LABELS[:, None]), (SCORES[:, :1], LABELS), (SCORES[:, 0], LABELS)]:
        with pytest.raises(ValueError, match="accuracy got scores of shape"):
            accuracy(scores, labels)


def test_report(capsys):
    report(torch.tensor(1.234, requires_grad=True), SCORES, LABELS)
    assert capsys.readouterr().out == "1.23, 0.75\n"


def test_dataset_and_loaders():
    data = Dataset(*blobs(10))
    assert data[:3][0].shape == (3, 6)
    train, valid = get_dls(data, data, 4)
    assert [len(y) for _, y in train] == [4, 4, 2] and [len(y) for _, y in valid] == [8, 2]
    with pytest.raises(ValueError, match="3 inputs and 2 targets"):
        Dataset([1, 2, 3], [1, 2])
