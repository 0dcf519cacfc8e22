"""The five training steps."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from torch import Tensor

from miniai.callback import Callback, CancelFitException, stock
from miniai.callbacks import shortcuts
from miniai.replay import graph_safe
from miniai.tensors import TARGET_KEYS, field, split_batch, unwrapped

if TYPE_CHECKING:
    from miniai.learner import Learner


class _Unstated(int):
    """A default that can be told from the same number given on purpose."""


ONE_INPUT = _Unstated(1)


class TrainCB(Callback):
    """The five steps of training. Subclass it to replace any of them.

    The first `n_inp` items of a batch go to the model, and the rest to the loss. A mapping goes to the model by
    keyword, where `forward` takes its keys; if the output then holds a `loss`, that is the loss.
    """

    n_inp: int = ONE_INPUT

    def __init__(self, n_inp: int = ONE_INPUT) -> None:
        self.n_inp = n_inp

    @stock
    @graph_safe
    def predict(self, learn: Learner) -> None:
        """Set `learn.preds`."""
        batch = learn.batch
        if isinstance(batch, Mapping) and (keys := _keywords(type(unwrapped(learn.model)).forward, tuple(batch))):
            learn.preds = learn.model(**{key: batch[key] for key in keys})
        else:
            learn.preds = learn.model(*split_batch(batch, learn.n_inp)[0])

    @stock
    @graph_safe
    def get_loss(self, learn: Learner) -> None:
        """Set `learn.loss`."""
        if isinstance(learn.batch, Mapping) and isinstance(loss := field(learn.preds, "loss"), Tensor):
            learn.loss = loss
        else:
            learn.loss = learn.loss_func(learn.preds, *split_batch(learn.batch, learn.n_inp)[1])

    @stock
    @graph_safe
    def backward(self, learn: Learner) -> None:
        """Add the gradients of `learn.loss` to the parameters."""
        learn.loss.backward()

    @stock
    def step(self, learn: Learner) -> None:
        """Change the weights."""
        shortcuts.step(learn.opt)

    @stock
    def zero_grad(self, learn: Learner) -> None:
        """Forget the gradients."""
        shortcuts.zero_grad(learn.opt)


@lru_cache(maxsize=64)
def _keywords(forward: Callable[..., Any], keys: tuple[str, ...]) -> tuple[str, ...]:
    """The keys of a batch to pass to `forward` by name; none, if it does not know them."""
    parameters = dict(list(inspect.signature(forward).parameters.items())[1:])
    if any(
        p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD and p.name not in keys for p in parameters.values()
    ):
        return ()
    if any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return keys
    known = tuple(key for key in keys if key in parameters)
    return known if set(known) - set(TARGET_KEYS) else ()


def stated_n_inp(cbs: Iterable[Any]) -> int:
    """The number of inputs that the callbacks agree on."""
    stated = {cb.n_inp: cb for cb in cbs if isinstance(cb, TrainCB) and not isinstance(cb.n_inp, _Unstated)}
    if len(stated) > 1:
        claims = " and ".join(f"{type(cb).__name__}(n_inp={n})" for n, cb in stated.items())
        raise ValueError(f"{claims} disagree on the number of inputs. Give n_inp once, or the same in each.")
    return next(iter(stated), 1)


class SingleBatchCB(Callback):
    """End the fit after one batch, which stays in `learn.batch`, `learn.preds` and `learn.loss`."""

    order = 1
    in_probes = False

    def after_batch(self, learn: Learner) -> None:
        raise CancelFitException
