"""Getting at batches as the model sees them: the first one, its inputs, and many joined into one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from miniai.callback import Callback, CancelFitException, Run, as_callbacks
from miniai.state import probing

if TYPE_CHECKING:
    from miniai.learner import Learner


class _FirstBatchCB(Callback):
    order = -225  # after mixing, and outside accumulation and CUDA graphs

    def __init__(self, look: Callable[[], Any]) -> None:
        self.look = look
        self.seen: list[Any] = []

    def around_compute(self, learn: Learner, run: Run) -> None:
        self.seen.append(self.look())
        raise CancelFitException


def on_first_batch(
    learn: Learner, look: Callable[[], Any], train: bool, cbs: Any = None, restore_rng: bool = False
) -> Any:
    """What `look()` gives when the first training or validation batch is ready for the model. Nothing changes."""
    first = _FirstBatchCB(look)
    with probing(learn, restore_rng):
        learn.fit(1, train=train, valid=not train, cbs=[*as_callbacks(cbs), first])
    if not first.seen:
        raise RuntimeError("No batch reached the model, so there is nothing to look at. A callback cancelled them all.")
    return first.seen[0]


def join(batches: Sequence[Any]) -> Any:
    """Batches as one nest of the same structure.

    Tensors are concatenated, or listed by sample where their shapes differ. Other objects are listed by batch.
    """
    first = batches[0]
    if isinstance(first, Tensor):
        if len({t.shape[1:] for t in batches}) > 1:
            return [sample for t in batches for sample in t]
        return torch.cat([torch.atleast_1d(t) for t in batches])
    if isinstance(first, PackedSequence):
        return [sample for packed in batches for sample in unpack_sequence(packed)]
    if isinstance(first, Mapping):
        return {key: join([batch[key] for batch in batches]) for key in first}
    if not isinstance(first, (tuple, list)):
        return None if first is None else list(batches)
    holds_samples = (
        all(isinstance(item, (str, int, float, Mapping)) for item in first) or len(set(map(len, batches))) > 1
    )
    if holds_samples and not hasattr(first, "_fields"):
        return [sample for batch in batches for sample in batch]
    parts = [join(part) for part in zip(*batches)]
    return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
