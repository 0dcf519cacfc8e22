import io

import matplotlib.pyplot as plt
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.augment import MixUpCB
from miniai.learner import CancelBatchException, Learner
from miniai.probes import capture_preds, confusion_matrix, show_image_batch, show_mistakes
from tests.helpers import On, blob_loaders, in_batches, loaders, mlp, raising

NAMES = ["cat", "<b>dog</b>", r"$\bad{$"]


def image_learner(**kw):
    batches = in_batches((torch.randn(50, 1, 4, 4), torch.arange(50) % 3), 8)
    dls = loaders(batches, batches)
    dls.class_names = NAMES
    return Learner(nn.Sequential(nn.Flatten(), nn.Linear(16, 3)), dls, F.cross_entropy, **kw)


def drawn(result):
    result.figure.savefig(io.BytesIO())  # fails on a name that is taken for a formula
    return torch.stack([torch.tensor(image.get_array().data) for ax in result.figure.axes for image in ax.images])


def test_a_batch_is_shown_as_the_model_gets_it():
    learn = image_learner()
    x = learn.dls.train[0][0][:, 0]
    negate = On(before_batch=lambda learn: setattr(learn, "batch", (-learn.batch[0], learn.batch[1])))
    shown = show_image_batch(learn, 3, negate, imsize=1)
    assert torch.equal(drawn(shown), -x[:3])
    assert [ax.get_title() for ax in shown.figure.axes[:2]] == NAMES[:2]
    mixed = drawn(show_image_batch(learn, cbs=MixUpCB(5.0)))
    assert mixed.shape == x.shape and not torch.equal(mixed, x)


def test_a_worked_confusion_matrix():
    true, taken = torch.tensor([0, 0, 0, 1, 1, 2, -100]), torch.tensor([0, 1, 1, 1, 0, 2, 2])
    scores = F.one_hot(taken).float()
    for preds, targets in ((taken, true), (scores.numpy(), true.numpy()), (scores[:6], F.one_hot(true[:6]))):
        result = confusion_matrix(preds, targets, NAMES)
        assert result.counts.tolist() == [[1, 2, 0], [1, 1, 0], [0, 0, 1]]
    assert result.most_confused() == [("cat", NAMES[1], 2), (NAMES[1], "cat", 1)]
    assert str(result).splitlines()[:2] == ["3 of 6 right", "  cat taken for <b>dog</b>: 2"]
    torch.testing.assert_close(drawn(result)[0, 0], torch.tensor([1 / 3, 2 / 3, 0]))


@pytest.mark.parametrize("shape", [(300, 4), (300, 150), (5, 3, 6, 7)])
def test_the_counts_are_those_of_torchmetrics(shape):
    from torchmetrics.functional.classification import multiclass_confusion_matrix

    scores, labels = torch.randn(shape), torch.randint(shape[1] - 1, (shape[0], *shape[2:]))
    assert torch.equal(confusion_matrix(scores, labels).counts, multiclass_confusion_matrix(scores, labels, shape[1]))


def test_a_learner_and_its_captured_predictions_agree():
    learn = image_learner()
    preds, labels, x = capture_preds(learn, inps=True)
    matrix = confusion_matrix(learn)
    assert matrix.class_names == NAMES
    assert torch.equal(matrix.counts, confusion_matrix(preds, labels).counts)
    losses = F.cross_entropy(preds, labels, reduction="none") * (preds.argmax(1) != labels)
    worst = losses.topk(5).indices
    for result in (
        show_mistakes(learn, max_n=5),
        show_mistakes(preds, labels, x, max_n=5),
        show_mistakes(preds.softmax(1), labels, x, max_n=5),
    ):
        assert [m.position for m in result.worst] == worst.tolist()
        assert [m.confidence for m in result.worst] == pytest.approx(preds.softmax(1)[worst].amax(1).tolist())
        assert torch.equal(drawn(result), x[worst, 0])
    assert len(plt.get_fignums()) == 5


def test_few_mistakes_or_none():
    scores, x = torch.eye(3) * 9, torch.rand(3, 1, 4, 4)
    assert str(show_mistakes(scores, torch.tensor([0, 1, 2]), x)) == "No mistakes"
    one = show_mistakes(scores, torch.tensor([1, 1, -1]), x, class_names=NAMES)
    assert str(one) == "sample 0: <b>dog</b> taken for cat (100%)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: confusion_matrix(torch.ones(4, 1), torch.ones(4)), "single logit"),
        (lambda: confusion_matrix(torch.ones(4, 3), torch.ones(5).long()), "whole class labels"),
        (lambda: confusion_matrix(torch.ones(4, 3), torch.rand(4)), "whole class labels"),
        (lambda: confusion_matrix(torch.ones(1, 3), torch.tensor([3])), "the label 3"),
        (lambda: confusion_matrix(torch.ones(1, 3) * torch.nan, torch.tensor([0])), "NaN"),
        (lambda: confusion_matrix(torch.tensor([10**9]), torch.tensor([0])), "up to 5,000"),
        (lambda: confusion_matrix(torch.tensor([0]), torch.tensor([-1])), "one labelled"),
        (lambda: confusion_matrix(torch.ones(4, 3)), "NoneType"),
        (lambda: confusion_matrix(image_learner(), NAMES), "by keyword"),
        (lambda: show_mistakes(torch.ones(1, 3), torch.tensor([0])), "an image for each"),
        (lambda: show_mistakes(image_learner(), max_n=0), "max_n=0"),
        (lambda: show_image_batch(Learner(mlp(), blob_loaders())), r"shape \(6,\)"),
        (lambda: show_image_batch(image_learner(cbs=On(before_batch=raising(CancelBatchException)))), "No batch"),
    ],
)
def test_errors(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()
