"""Small problems, and the plain PyTorch loop that the Learner is compared with."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from miniai.callback import Callback

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def blobs(n=96, seed=0):
    """Inputs of 6 features, and one of 3 classes that a linear map decides."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 6, generator=generator)
    return x, (x[:, :3] - x[:, 3:]).argmax(1)


def in_batches(tensors, size):
    return list(zip(*(t.split(size) for t in tensors)))


def loaders(train, valid=None):
    return SimpleNamespace(train=train, valid=valid)


def blob_loaders(n=88, size=16):
    return loaders(in_batches(blobs(n), size), in_batches(blobs(40, seed=1), size))


def mlp(seed=0, norm=False, dropout=0.0):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(16)] * norm + [nn.ReLU()] + [nn.Dropout(dropout)] * bool(dropout)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Linear(16, 3))


def plain_fit(model, dls, opt, epochs=1, loss_func=F.cross_entropy, after_step=lambda: None):
    for _ in range(epochs):
        model.train()
        for x, y in dls.train:
            loss_func(model(x), y).backward()
            opt.step()
            after_step()
            opt.zero_grad()
        model.eval()
        with torch.no_grad():
            for x, _ in dls.valid or ():
                model(x)
    return model


def assert_same_weights(a, b, tolerance=0.0):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=tolerance, atol=tolerance)


class On(Callback):
    """A callback from functions: `On(after_batch=lambda learn: ...)`."""

    def __init__(self, order=0, **events):
        self.order = order
        vars(self).update(events)


def raising(error, when=lambda learn: True):
    def event(learn):
        if when(learn):
            raise error

    return event
