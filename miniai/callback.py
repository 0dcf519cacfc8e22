"""Callbacks, the events that they answer, and how those are dispatched."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache, partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from miniai.learner import Learner

__all__ = ["Callback", "CancelBatchException", "CancelEpochException", "CancelFitException", "run_cbs", "with_cbs"]

Run = Callable[[], Any]
F = TypeVar("F", bound=Callable[..., Any])

STEPS = ("predict", "get_loss", "backward", "step", "zero_grad")
REGIONS = ("fit", "epoch", "batches", "batch", "compute", "forward", "backward", "update", "step", "save")
EVENTS = (
    *(f"{when}_{what}" for what in ("fit", "epoch", "batch") for when in ("before", "after", "cleanup")),
    *("after_predict", "after_loss", "after_backward", "after_step"),
    *(f"around_{region}" for region in REGIONS),
)


class CancelFitException(Exception):
    """Raise in a callback to end the fit. `after_fit` is skipped; every cleanup runs."""


class FitFinished(CancelFitException):
    """Ends a fit that has reached its goal, so that it is not resumed."""


class CancelEpochException(Exception):
    """Raise in a callback to end this training or validation pass. `after_epoch` is skipped."""


class CancelBatchException(Exception):
    """Raise in a callback to skip the rest of this batch, and `after_batch`."""


CANCELS = {"batch": CancelBatchException, "epoch": CancelEpochException, "fit": CancelFitException}


class Callback:
    """The base of all callbacks. Define a method, taking `learn`, for each event to answer.

    Events: `before_`, `after_` and `cleanup_` + `fit`, `epoch` or `batch`; `after_predict`, `after_loss`,
    `after_backward`, `after_step`. Callbacks run by `order`, and ties in list order.

    `around_X(learn, run)` wraps a region of the loop, which it enters by calling `run()`; a lower order is further out.
    Define `state_dict()` and `load_state_dict(state)` to be part of checkpoints.
    """

    order: float = 0
    in_probes = True  # False keeps a callback that records, writes or schedules out of `lr_find` and its kin
    optional_state = False  # True where `state_dict` is only a record, which a resumed run may add or drop
    companions: tuple[Callback, ...] = ()  # callbacks that are attached along with this one

    def for_probe(self) -> Callback | None:
        """What runs in this callback's place during a probe."""
        return self if self.in_probes else None


def _methods(cbs: Iterable[Any], name: str) -> list[Callable[..., Any]]:
    ordered = sorted(cbs, key=lambda cb: getattr(cb, "order", 0))
    return [method for cb in ordered if callable(method := getattr(cb, name, None))]


def _is_cancel(error: BaseException) -> bool:
    return isinstance(error, tuple(CANCELS.values()))


def _first(error: BaseException | None, later: BaseException) -> BaseException:
    """Which of two exceptions to raise: the earlier, unless it is only a cancel."""
    if error is None or (_is_cancel(error) and not _is_cancel(later)):
        return later
    if not _is_cancel(later):
        error.add_note(f"A cleanup then failed too: {later!r}")
    return error


def _fire(methods: list[Callable[..., Any]], name: str, learn: Any) -> None:
    __tracebackhide__ = True  # IPython and pytest leave such frames out, so that the user's own stand out
    error = None
    for method in methods:
        try:
            method(learn)
        except BaseException as failure:
            if not name.startswith("cleanup_"):
                raise
            error = _first(error, failure)
    if error is not None:
        raise error


def run_cbs(cbs: Iterable[Any], name: str, learn: Any = None) -> None:
    """Call the method `name` of each callback that has it, by `order`. Every cleanup runs, even if one fails."""
    _fire(_methods(cbs, name), name, learn)


def with_cbs(name: str) -> Callable[[F], F]:
    """Decorate a method so that `before_`, `after_` and `cleanup_` + `name` fire around it, through `self.callback`.

    The matching cancel exception skips to the cleanup, which also runs after an error.
    """
    before, after, cleanup = (f"{when}_{name}" for when in ("before", "after", "cleanup"))
    cancel = CANCELS.get(name, ())

    def decorate(method: Any) -> Any:
        @wraps(method)
        def with_events(self: Any, *args: Any, **kwargs: Any) -> None:
            __tracebackhide__ = True

            def run() -> None:
                __tracebackhide__ = True
                self.callback(before)
                method(self, *args, **kwargs)
                self.callback(after)

            try:
                self.around(name, run) if hasattr(self, "around") else run()
            except cancel:
                pass
            except BaseException as error:
                try:
                    self.callback(cleanup)
                except BaseException as later:
                    if _first(error, later) is later:
                        raise
                raise
            self.callback(cleanup)

        return with_events

    return decorate


def stock(step: F) -> F:
    """Mark a step as a default, which any override beats."""
    step.is_stock = True  # type: ignore[attr-defined]
    return step


def _overrides(step: Any) -> bool:
    return callable(step) and not getattr(step, "is_stock", False)


class Dispatch:
    """Who answers what among a list of callbacks. Each name is looked up once, when it is first needed."""

    def __init__(self, cbs: Iterable[Any]) -> None:
        self.cbs = list(cbs)
        self._methods: dict[str, list[Callable[..., Any]]] = {}
        self._wrappers: dict[str, list[Callable[..., Any]]] = {}
        self._overrides: dict[str, Callable[..., Any] | None] = {}

    def fire(self, name: str, learn: Learner) -> None:
        """Call the methods for an event."""
        __tracebackhide__ = True
        if name not in self._methods:
            self._methods[name] = _methods(self.cbs, name)
        if methods := self._methods[name]:
            _fire(methods, name, learn)

    def around(self, region: str, learn: Learner, run: Run) -> None:
        """Call `run` inside every `around_` method for a region."""
        __tracebackhide__ = True
        if region not in self._wrappers:
            self._wrappers[region] = _methods(self.cbs, f"around_{region}")[::-1]
        for wrapper in self._wrappers[region]:
            run = partial(wrapper, learn, run)
        run()

    def override(self, step: str, learn: Learner) -> Callable[..., Any] | None:
        """The callback method that takes over a step, if there is one."""
        if step not in self._overrides:
            owners = [owner for owner in (learn, *self.cbs) if _overrides(getattr(owner, step, None))]
            if len(owners) > 1:
                names = " and ".join(type(owner).__name__ for owner in owners)
                raise TypeError(
                    f"{names} each override `{step}`, but a step has one owner. "
                    "Remove one, or rename its method if it is not meant as a training step."
                )
            self._overrides[step] = getattr(owners[0], step) if owners and owners[0] is not learn else None
        return self._overrides[step]


def as_callbacks(cbs: Any) -> list[Any]:
    """A new, checked list from None, one callback (even an iterable one) or any iterable of them."""
    if cbs is None:
        return []
    if isinstance(cbs, type):
        raise TypeError(f"{cbs.__name__} is a class, not a callback. Pass an instance: {cbs.__name__}().")
    if isinstance(cbs, Callback) or any(hasattr(cbs, name) for name in (*EVENTS, "predict", "get_loss")):
        for name in dir(cbs):
            if (meant := _misspelt(name)) and callable(getattr(cbs, name, None)):
                message = f"{type(cbs).__name__}.{name} is not an event, so it never runs. Did you mean `{meant}`?"
                warnings.warn(message, stacklevel=2)
        return [cbs, *cbs.companions] if isinstance(cbs, Callback) else [cbs]
    if isinstance(cbs, Iterable) and not isinstance(cbs, (str, bytes)) and not hasattr(cbs, "shape"):
        return list({id(cb): cb for item in cbs for cb in as_callbacks(item)}.values())
    if any(hasattr(cbs, name) for name in STEPS):
        return [cbs]
    raise TypeError(f"{cbs!r} is not a callback: it answers no event. Subclass Callback and pass an instance.")


@lru_cache(maxsize=4096)
def _misspelt(name: str) -> str | None:
    """The event or step that a method name nearly is."""
    if name.startswith("_") or name in EVENTS or name in STEPS:
        return None
    # Short step names have honest neighbours, such as `steps` and `predicted`.
    known = [*EVENTS, "get_loss", "zero_grad"]
    cutoff = 0.75 if name.startswith(("before", "after", "cleanup", "around")) else 0.9
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=cutoff)), None)


def say(learn: Learner, message: str) -> None:
    """Tell the user something: on the main process only, and not during a probe."""
    if learn.world.is_main and not learn.probing:
        print(message, flush=True)


class World:
    """The processes that share a fit. This one is alone; `DistributedCB` puts a larger one in `learn.world`."""

    rank = 0
    size = 1
    filling_in = False  # this process has run out of data, and repeats a batch that counts for nothing

    @property
    def is_main(self) -> bool:
        """Whether this is the process that prints and writes."""
        return self.rank == 0

    def total(self, n_samples: int) -> int:
        """The size of the current batch over all processes, given its size on this one."""
        return n_samples

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any process. All processes must call this at the same point."""
        return flag

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, by rank. All processes must call this at the same point."""
        return [value]
