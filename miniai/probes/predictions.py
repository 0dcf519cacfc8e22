"""Predictions on the validation set, plain or averaged over augmentations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from miniai.callback import Callback, Run, as_callbacks
from miniai.probes.batches import join
from miniai.state import preserved, probing
from miniai.tensors import (
    leaves,
    listify,
    main_output,
    map_inputs,
    map_leaves,
    own_copy,
    split_batch,
    tensors_in,
    to_cpu,
    widen,
)

if TYPE_CHECKING:
    from miniai.learner import Learner

Transform = Callable[[Tensor], Tensor]

MAX_WAITING_BYTES = 32 << 20


def _alone(parts: Sequence[Any]) -> Any:
    return parts[0] if len(parts) == 1 else tuple(parts) or None


class CapturePreds(Callback):
    """Keep the latest validation pass on the CPU, as `all_inps`, `all_preds` and `all_targs`.

    Several inputs or targets give a tuple, and none gives None. `inps=False` leaves the inputs out, to save memory.
    """

    in_probes = False

    def __init__(self, inps: bool = True) -> None:
        self.inps = inps
        self.all_inps = self.all_preds = self.all_targs = None

    def around_fit(self, learn: Learner, run: Run) -> None:
        self.all_inps = self.all_preds = self.all_targs = None
        run()

    def around_batches(self, learn: Learner, run: Run) -> None:
        self._kept: list[Any] = []
        self._waiting: list[Any] = []
        self._waiting_bytes = 0
        try:
            run()
        finally:
            self._fetch()
            kept, self._kept = self._kept, []
            if kept:
                self.all_inps, self.all_preds, self.all_targs = map(join, zip(*kept))

    def after_batch(self, learn: Learner) -> None:
        if learn.training or learn.world.filling_in:
            return
        inputs, targets = split_batch(learn.batch, learn.n_inp)
        self._waiting.append(own_copy((_alone(inputs) if self.inps else None, learn.preds, _alone(targets))))
        self._waiting_bytes += sum(t.nbytes for t in tensors_in(self._waiting[-1]))
        if self._waiting_bytes > MAX_WAITING_BYTES:
            self._fetch()

    def _fetch(self) -> None:
        self._kept += to_cpu(self._waiting)  # waits for the device
        self._waiting, self._waiting_bytes = [], 0


def validate(learn: Learner, cbs: Any) -> None:
    """Run a validation pass that changes nothing, with `cbs` added."""
    if getattr(learn.dls, "valid", None) is None:
        raise ValueError("Predictions are made on `dls.valid`, and there is none. Pass DataLoaders(train, valid).")

    def one_pass() -> None:
        with probing(learn):
            learn.fit(1, train=False, cbs=cbs)

    learn.around("save", one_pass)  # in the middle of a fit, this brings in the weights that are scored and saved


def capture_preds(learn: Learner, cbs: Any = None, inps: bool = False) -> tuple[Any, ...]:
    """`(preds, targets)` for the whole validation set, on the CPU; with `inps`, `(preds, targets, inputs)`.

    `cbs` are added for this pass only.
    """
    captured = CapturePreds(inps)
    validate(learn, [captured, *as_callbacks(cbs)])
    results = captured.all_preds, captured.all_targs, captured.all_inps
    return results if inps else results[:2]


class _AverageViewsCB(Callback):
    """Predict on each batch as it is and as each transform makes it, and leave the mean in `learn.preds`."""

    order = -250  # outside CUDA graphs, which can then replay each view

    def __init__(self, tfms: list[Transform]) -> None:
        self.tfms = tfms

    def around_compute(self, learn: Learner, run: Run) -> None:
        batch, views = learn.batch, []
        for tfm in self.tfms:
            learn.batch = self._view(tfm, own_copy(batch), learn.n_inp)
            run()
            views.append(list(leaves(own_copy(learn.preds))))
        learn.batch = batch
        run()
        output = main_output(learn.preds)
        if not (isinstance(output, Tensor) and output.is_floating_point()) or output.ndim > 3:
            what = f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output)
            raise ValueError(
                f"tta averages scores for whole samples, but the model gives {what}. "
                "Call capture_preds for each view, undo the transform on its predictions, and combine those."
            )
        others = zip(*views)
        learn.preds = map_leaves(lambda plain: _mean(plain, *next(others)), learn.preds)

    @staticmethod
    def _view(tfm: Transform, batch: Any, n_inp: int) -> Any:
        pending = [tfm]
        return map_inputs(lambda x: pending.pop()(x) if pending else x, batch, n_inp)


def _mean(plain: Any, *others: Any) -> Any:
    if isinstance(plain, Tensor) and plain.is_floating_point():
        return widen(torch.stack([plain, *others])).mean(0)
    return plain


def _mirror(x: Tensor) -> Tensor:
    if x.ndim != 4:
        raise ValueError(
            f"tta mirrors NCHW images by default, but the input has the shape {tuple(x.shape)}. Give `tfms`."
        )
    return x.flip(3)


def tta(
    learn: Learner, tfms: Transform | Sequence[Transform] = _mirror, n: int = 1, cbs: Any = None, inps: bool = False
) -> tuple[Any, ...]:
    """Test-time augmentation: `capture_preds`, averaged over the plain input and `n` draws of each of `tfms`.

    A transform takes and returns the first input; a module runs in training mode. The default mirrors left to right.
    """
    transforms = listify(tfms)
    if n < 1 or not transforms:
        raise ValueError(
            f"tta got {len(transforms)} transforms and n={n}. Give at least 1 of each, or use capture_preds."
        )
    modules = nn.ModuleList(tfm for tfm in transforms if isinstance(tfm, nn.Module))
    with preserved(modules):
        modules.train()
        return capture_preds(learn, [*as_callbacks(cbs), _AverageViewsCB(transforms * n)], inps)
