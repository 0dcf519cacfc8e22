"""Measuring what a batch's loss divides by, so that batches can be combined as if they were one."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from miniai.dispatch import is_override
from miniai.errors import warn
from miniai.tensors import IGNORED, TARGET_KEYS, keywords_for, split_batch

if TYPE_CHECKING:
    from miniai.learner import Learner

SUM = "sum"  # the divisor of a loss that is a sum over its samples
_SOME_SUM = "some sum"  # of a sum that may be of anything, such as of means

# Of torch's losses, these average over the rows of their input. The others average over all its values.
_BY_ROW = ("ctc_loss", "cosine_embedding_loss", "margin_ranking_loss", "multi_margin_loss", "triplet_margin_loss")
_CLASS_OPTIONS = {"weight": None, "size_average": None, "ignore_index": IGNORED, "reduce": None, "reduction": "mean"}
_WARN_OF_SHAPES = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss)
_DIVISIONS = ("div", "divide", "truediv", "itruediv")
_SAME_SUM = ("neg", "float", "double", "to", "clone", "detach", "squeeze")


class Weighing:
    """Sets `learn.batch_weight` from how the loss is worked out, unless the user has set it.

    The model is watched too while it may be taking the loss itself, which its first batch shows.
    """

    def __init__(self) -> None:
        self._model_may_take_loss = True
        self._in_model: Divisors | None = None

    def of_model(self, learn: Learner) -> AbstractContextManager[None]:
        """Watch `predict`."""
        self._in_model = None
        is_watched = self._model_may_take_loss and _model_sees_targets(learn)
        return self._watching_model(learn) if is_watched else nullcontext()

    @contextmanager
    def _watching_model(self, learn: Learner) -> Iterator[None]:
        with Divisors(learn.n_samples) as self._in_model:
            yield
        # To stop watching compiled code would have it compiled again.
        self._model_may_take_loss = bool(self._in_model.kind or self._in_model.was_compiled)

    @contextmanager
    def of_loss(self, learn: Learner) -> Iterator[None]:
        """Watch `get_loss`."""
        earlier, self._in_model = self._in_model, None
        with Divisors(learn.n_samples, earlier) as seen:
            yield
        seen.tell(learn, getattr(learn, "loss", None))


def _model_sees_targets(learn: Learner) -> bool:
    if learn._current().owners["predict"] or is_override(learn.predict):
        return True
    if isinstance(learn.batch, Mapping):
        return any(key in TARGET_KEYS for key in keywords_for(learn.model, learn.batch))
    return learn.n_inp > 1 and not split_batch(learn.batch, learn.n_inp)[1]


class Divisors(TorchFunctionMode):
    """Inside this context, follow what each single number that torch works out has been divided by.

    That is known of torch's losses, of a mean or a sum of values for each sample, and of a sum over a count. Whatever
    is made from a mean has that mean's divisor. A sum stays one only if it is added to other sums: times a number, it
    might be a mean.
    """

    def __init__(self, n_samples: int, earlier: Divisors | None = None) -> None:
        super().__init__()
        self.n_samples = n_samples
        self.kind: str | None = earlier.kind if earlier else None  # the first of torch's losses that was called
        self.was_compiled = False
        self._results: list[tuple[Tensor, Any]] = list(earlier._results) if earlier else []
        self._has_averaged = self._has_rescaled = self._has_picked = False

    def of(self, x: Any) -> Any:
        """The divisor of a number, `SUM` if it has none, or None if that is not known."""
        divisor = self._noted(x)
        if divisor is None and self.was_compiled:  # what was made from a mean there has not been followed
            divisor = next(
                (noted for _, noted in self._results if noted is not None and not isinstance(noted, str)), None
            )
        return None if divisor is _SOME_SUM else divisor

    def tell(self, learn: Learner, loss: Any) -> None:
        """Give a learner what was seen of `loss`. A weight that it has been given already stands."""
        learn.loss_kind = self.kind or learn.loss_kind
        if learn._divisor is None:
            learn._divisor = self.of(loss)

    def _noted(self, x: Any) -> Any:
        return next((divisor for result, divisor in reversed(self._results) if result is x), None)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # only the losses of classes are noted there, which keeps the graph whole
            self.was_compiled, result = True, func(*args, **kwargs)
            if func is F.cross_entropy or func is F.nll_loss:
                self._note_loss(
                    func.__name__, args, _CLASS_OPTIONS | dict(zip(_CLASS_OPTIONS, args[2:])) | kwargs, result
                )
            return result
        if "reduction" not in kwargs:
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and args:
                self._note_step(func.__name__.strip("_"), args, result)
            return result
        if func is F.l1_loss and "weight" not in kwargs:
            kwargs = kwargs | {"weight": _dropped_weight()}
        if func in _WARN_OF_SHAPES and isinstance(args[1], Tensor) and args[0].shape != args[1].shape:
            args = (*_broadcast(func.__name__, *args[:2]), *args[2:])
        result = func(*args, **kwargs)
        self._note_loss(func.__name__, args, kwargs, result)
        return result

    def _note_loss(self, name: str, args: Any, options: dict[str, Any], result: Tensor) -> None:
        self.kind = self.kind or name
        if options["reduction"] == "none":
            self._has_picked = True
        elif args[0].ndim:
            self._results.append(
                (result, SUM if options["reduction"] == SUM else _loss_divisor(name, args[0], args[1], options))
            )

    def _note_step(self, name: str, args: Any, result: Tensor) -> None:
        if result.ndim == 0 or name == "stack":
            self._results.append((result, self._divisor_after(name, args)))
        self._has_averaged |= name in ("mean", "stack")
        self._has_rescaled |= name in (*_DIVISIONS, "softmax", "normalize")
        self._has_picked |= name == "masked_select" or (
            name == "getitem" and getattr(args[1], "dtype", 0) == torch.bool
        )

    def _divisor_after(self, name: str, args: Any) -> Any:
        operands = args[0] if isinstance(args[0], (list, tuple)) else args[:2]
        noted = [self._noted(x) for x in operands]
        if name in _DIVISIONS and isinstance(noted[0], str) and len(args) > 1:
            return args[1].detach() if isinstance(args[1], Tensor) else args[1]
        if means := [divisor for divisor in noted if divisor is not None and not isinstance(divisor, str)]:
            return means[0]
        if name in ("mean", SUM) and args[0].ndim:
            is_by_sample = not self._has_averaged and (len(args[0]) == self.n_samples or self._has_picked)
            if name == "mean":
                return args[0].numel() if is_by_sample else None
            return SUM if is_by_sample and not self._has_rescaled else _SOME_SUM
        if name in _SAME_SUM or (name in ("add", "iadd", "sub", "isub") and noted[0] is noted[-1]):
            return noted[0]
        return _SOME_SUM if name in ("mul", "rmul") and any(noted) else None


def _loss_divisor(name: str, scores: Tensor, target: Tensor, options: dict[str, Any]) -> Any:
    """What one of torch's losses divides its sum by, as its documentation has it."""
    if name in ("cross_entropy", "nll_loss"):
        if target.is_floating_point():  # the probability of each class
            return scores.numel() // scores.shape[min(1, scores.ndim - 1)]
        counted, weight = target != options["ignore_index"], options["weight"]
        return counted.sum() if weight is None else (weight.detach()[target.long() * counted] * counted).sum()
    if name in _BY_ROW or options["reduction"] == "batchmean":
        return scores.shape[int(name == "ctc_loss")]
    if name in ("mse_loss", "l1_loss") and options.get("weight") is not None:
        return options["weight"].detach().sum()
    return scores.numel()


def _dropped_weight() -> Tensor | None:
    """The `weight` of the running call of `l1_loss`. torch fails to hand it to a watcher, which must not lose it."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals["weight"] for frame in frames if frame.f_code is F.l1_loss.__code__), None)


def _broadcast(name: str, preds: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """Do it before torch does, whose warning would point at the line that watches, and not at the user's."""
    warn(
        f"{name} got predictions of shape {tuple(preds.shape)}, and targets of shape {tuple(targets.shape)}. The "
        "loss is broadcasting them, which is rarely meant. Give both one shape."
    )
    return torch.broadcast_tensors(preds, targets)
