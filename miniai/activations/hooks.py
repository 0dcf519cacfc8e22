"""Functions that run beside a module's forward or backward pass."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self, SupportsIndex

import torch
from torch import nn

from miniai.activations.backward import GradientTaps
from miniai.activations.measure import STATS
from miniai.activations.series import Series
from miniai.replay import is_graph_safe
from miniai.tensors import listify, map_tensors, unwrapped

HookFunction = Callable[..., Any]


class _Listener:
    """What is registered on a module. In a copied or pickled model it does nothing, so the copy is not recorded."""

    def __init__(self, run: Callable[..., Any] | None = None, declared: Any = None, observes: bool = True) -> None:
        self.run, self.observes = run, observes
        self.is_graph_safe = self if run is None or is_graph_safe(declared) else None
        named = getattr(declared, "func", declared)
        self.__qualname__ = self.__name__ = getattr(named, "__qualname__", type(named).__name__)

    def __call__(self, *args: Any) -> Any:
        if self.run is None:
            return None
        # Traced, a function that appends to a list would be compiled anew on every batch.
        return (torch.compiler.disable(self.run) if torch.compiler.is_compiling() else self.run)(*args)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Listener, ()


class Record:
    """The statistics of one layer: `stats` is `(means, deviations, histograms)`, lists with an entry a batch."""

    def __init__(self, name: str) -> None:
        self.name, self.series = name, Series()
        self._stats: Any = None
        self._n_listed = 0

    @property
    def stats(self) -> Any:
        """Lists of CPU tensors. They are made when read: recording itself never waits for the device."""
        if self._n_listed < len(self.series):
            rows = self.series.table(self._n_listed)
            self.stats = self._stats or ([], [], [])
            for entries, column in zip(self._stats, STATS):
                entries.extend(rows[:, column].unbind())
        if self._stats is None:
            raise AttributeError(f"The hook on {self.name} has no `stats` yet: no batch has been recorded.")
        return self._stats

    @stats.setter
    def stats(self, value: Any) -> None:
        self._stats, self._n_listed = value, len(self.series)

    @stats.deleter
    def stats(self) -> None:
        self.stats = None

    def load_series(self, state: dict[str, Any]) -> None:
        """Replace what is recorded with a `series.state_dict()`."""
        self.series.load_state_dict(state)
        self._stats, self._n_listed = None, 0


class Hook(Record):
    """Call `f(hook, module, inputs, output)` after each forward pass of `module`, until `remove()`.

    `f` may keep what it likes in attributes of the hook. A result other than None replaces the output.
    With `backward=True` it is `f(hook, module, grad_inputs, grad_outputs)` in the backward pass, with a gradient or
    None for each tensor, and the result is ignored. In a `with` block, the hook is removed on leaving.
    """

    observes = True  # the model does not depend on this hook, so extra passes such as LSUV's may skip it

    def __init__(self, module: nn.Module, f: HookFunction, backward: bool = False) -> None:
        if not isinstance(module, nn.Module) or not callable(f):
            given = f"{type(module).__name__} and {type(f).__name__}"
            raise TypeError(f"Hook takes a module and then a function f(hook, module, inputs, output), not {given}.")
        super().__init__(type(module).__name__)
        listener = partial(_Listener, declared=f, observes=self.observes)
        if backward:
            taps = GradientTaps(partial(f, self))
            self._handles = [
                module.register_forward_pre_hook(listener(taps.before)),
                module.register_forward_hook(listener(taps.after), always_call=True),
            ]
        else:
            self._handles = [module.register_forward_hook(listener(partial(f, self)))]

    def remove(self) -> None:
        """Take the hook off its module. What it has kept stays readable."""
        while self._handles:
            self._handles.pop().remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class Hooks(list[Hook]):
    """A `Hook` with `f` on each of `modules`, given in either order. A model stands for its direct children.

    `remove()`, or leaving a `with` block, removes them all; `del hooks[i]` removes one.
    """

    def __init__(self, modules: Any, f: Any, backward: bool = False) -> None:
        if callable(modules) and not isinstance(modules, nn.Module):
            modules, f = f, modules
        super().__init__()
        try:
            for module in as_modules(modules):
                self.append(Hook(module, f, backward))
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:  # type: ignore[override]
        """Take every hook off its module. What they have kept stays readable."""
        for hook in self:
            hook.remove()

    def __delitem__(self, index: SupportsIndex | slice) -> None:
        for hook in listify(self[index]):
            hook.remove()
        super().__delitem__(index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


class SaveFeatures(Hook):
    """Keep the latest output of `module` in `features`, until `close()`.

    It is a copy, so a later in-place layer does not change it, and gradients flow through it.
    """

    observes = False  # a U-Net reads `features` in its own forward pass
    features: Any = None

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module, SaveFeatures._save)

    def _save(self, module: nn.Module, inputs: Any, output: Any) -> None:
        self.features = map_tensors(torch.clone, output)

    def close(self) -> None:
        """Stop saving."""
        self.remove()


def as_modules(modules: nn.Module | Iterable[nn.Module]) -> list[nn.Module]:
    """A list of modules. A model stands for its direct children, or for itself if it has none."""
    if isinstance(modules, nn.Module):
        return list(unwrapped(modules).children()) or [modules]
    return list(modules)
