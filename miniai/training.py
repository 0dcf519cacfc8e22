"""The training loop with no callbacks: what `Learner.fit` does when nothing is attached."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from miniai.datasets import get_dls
from miniai.tensors import main_output

__all__ = ["Dataset", "accuracy", "fit", "get_dls", "report"]


class Dataset(torch.utils.data.Dataset[Any]):
    """Pairs of `x[i]` and `y[i]`. The index may be anything that both take, such as a slice."""

    def __init__(self, x: Any, y: Any) -> None:
        if len(x) != len(y):
            raise ValueError(f"Dataset got {len(x)} inputs and {len(y)} targets. Give one target for each input.")
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, i: Any) -> tuple[Any, Any]:
        return self.x[i], self.y[i]


def accuracy(out: Any, yb: Tensor) -> Tensor:
    """The share of the labels `yb` whose class has the highest score in `out`; NaN if a score is NaN.

    The classes lie along dimension 1, as `cross_entropy` has them, or else along the last. `out` may be any output that
    holds the scores first or as `logits`.
    """
    scores = main_output(out)
    for dim in (1, scores.ndim - 1):
        if 0 < dim < scores.ndim and scores.shape[dim] > 1 and scores.select(dim, 0).shape == yb.shape:
            best, chosen = scores.detach().max(dim)
            return (chosen == yb).float().masked_fill(best.isnan(), math.nan).mean()
    raise ValueError(
        f"accuracy got scores of shape {tuple(scores.shape)} and labels of shape {tuple(yb.shape)}. "
        "Give a score for each of two or more classes, and one label a sample, such as (n, classes) and (n,)."
    )


def report(loss: Tensor | float, preds: Any, yb: Tensor) -> None:
    """Print a batch's loss and accuracy."""
    print(f"{loss:.2f}, {accuracy(preds, yb):.2f}")


def fit(
    epochs: int,
    model: nn.Module,
    loss_func: Callable[..., Tensor],
    opt: Any,
    train_dl: Iterable[Any],
    valid_dl: Iterable[Any],
) -> tuple[float, float]:
    """Train a classifier, printing the validation loss and accuracy after each epoch. Returns the last of those."""
    result = math.nan, math.nan
    opt.zero_grad()
    for epoch in range(epochs):
        model.train()
        for xb, yb in _not_empty(train_dl, "training"):
            loss_func(model(xb), yb).backward()
            opt.step()
            opt.zero_grad()
        result = _validate(model, loss_func, valid_dl)
        print(epoch, *result)
    return result


@torch.no_grad()
def _validate(model: nn.Module, loss_func: Callable[..., Tensor], valid_dl: Iterable[Any]) -> tuple[float, float]:
    model.eval()
    loss = right = count = 0.0
    for xb, yb in _not_empty(valid_dl, "validation"):
        preds = model(xb)
        # Weighted by samples, as the last batch may be short.
        loss += loss_func(preds, yb).item() * len(yb)
        right += accuracy(preds, yb).item() * len(yb)
        count += len(yb)
    return loss / count, right / count


def _not_empty(loader: Iterable[Any], name: str) -> Iterable[Any]:
    batch = None
    for batch in loader:
        yield batch
    if batch is None:
        raise ValueError(f"The {name} loader gave no batches. A generator is read only once: pass a DataLoader.")
