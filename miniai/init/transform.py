"""Changing each batch before the model sees it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from miniai.callback import Callback

if TYPE_CHECKING:
    from miniai.learner import Learner


class BatchTransformCB(Callback):
    """Replace each batch by `tfm(batch)`, in the training pass, the validation pass or both.

    `tfm` gets and returns the whole batch, targets included. If it is a module, its mode is left alone.
    List this after `DeviceCB` to transform on the device.
    """

    def __init__(self, tfm: Callable[[Any], Any], on_train: bool = True, on_val: bool = True) -> None:
        self.tfm, self.on_train, self.on_val = tfm, on_train, on_val

    def before_batch(self, learn: Learner) -> None:
        if self.on_train if learn.training else self.on_val:
            batch = self.tfm(learn.batch)
            if batch is None:
                raise TypeError(f"BatchTransformCB's transform {self.tfm!r} returned None. Return the new batch.")
            learn.batch = batch
