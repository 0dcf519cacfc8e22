"""Callbacks that keep hooks on a model for the length of a fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import wraps
from typing import TYPE_CHECKING, Any

from torch import nn

from miniai.activations.hooks import HookFunction, Hooks, Record, as_modules
from miniai.callback import Callback
from miniai.replay import graph_safe, is_graph_safe
from miniai.tensors import unwrapped

if TYPE_CHECKING:
    from miniai.learner import Learner

ModuleFilter = Callable[[nn.Module], Any] | type | tuple[type, ...] | None
FIRST_STEPS = 10  # always recorded: they show the initialisation, and most divergences


def check_filter(mod_filter: Any) -> ModuleFilter:
    """Refuse what cannot be a filter, such as a model, which would be called on each of its own layers."""
    if isinstance(mod_filter, nn.Module) or not (isinstance(mod_filter, tuple | None) or callable(mod_filter)):
        raise TypeError(
            f"`mod_filter` is a {type(mod_filter).__name__}, but must be a function of a module, a class or a tuple "
            "of classes. To watch certain modules, pass `lambda module: module in chosen`."
        )
    return mod_filter


def check_every(cb: Callback, every: Any) -> int:
    """Refuse what cannot be the interval between recorded steps."""
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"{type(cb).__name__}(every={every!r}): give a whole number of steps, 1 or more.")
    return every


def is_due(step: int, every: int) -> bool:
    """Whether a step, counted from 0, is one to record."""
    return step < FIRST_STEPS or step % every == 0


def matching(model: nn.Module, mod_filter: ModuleFilter) -> list[nn.Module]:
    """The modules, at any depth, that a filter accepts. It is a function, a class or a tuple of classes."""
    modules = unwrapped(model).modules()
    if isinstance(mod_filter, (type, tuple)):
        return [module for module in modules if isinstance(module, mod_filter)]
    return [module for module in modules if mod_filter is None or mod_filter(module)]


def layer_names(model: nn.Module, modules: list[nn.Module]) -> list[str]:
    """Names such as `body.0 (Conv2d)`. The model itself, and a module outside it, go by their class."""
    paths = {id(module): path for path, module in unwrapped(model).named_modules()}
    return [f"{paths[id(m)]} ({type(m).__name__})" if paths.get(id(m)) else type(m).__name__ for m in modules]


def warn_of_no_match(cb: Callback) -> None:
    """Say that a callback's filter has left it with nothing to do."""
    message = f"{type(cb).__name__} matches no module of the model, so it records nothing. Check its `mod_filter`."
    warnings.warn(message, stacklevel=3)


def check_same_layers(cb: Callback, saved: list[str], present: list[str]) -> None:
    """Refuse the state of a callback that watched other layers."""
    if list(saved) != present:
        raise ValueError(
            f"The saved {type(cb).__name__} watched the layers {saved}, but this one watches {present}. "
            "Resume with the same filter, or without this callback."
        )


class HooksCallback(Callback):
    """Call `hookfunc(hook, module, inputs, output)` on the chosen modules during a fit.

    They are `mods`, else those at any depth that `mod_filter` accepts (a function, a class or a tuple of classes),
    else all. `hooks`, `len()`, indexing and iteration give the hooks of the latest fit, each with a `name`.
    """

    in_probes = False
    optional_state = True
    hooks: Any = ()

    def __init__(
        self,
        hookfunc: HookFunction,
        mod_filter: ModuleFilter = None,
        on_train: bool = True,
        on_valid: bool = False,
        mods: Any = None,
    ) -> None:
        self.hookfunc, self.mod_filter = hookfunc, check_filter(mod_filter)
        self.on_train, self.on_valid = on_train, on_valid
        self.mods = None if mods is None else as_modules(mods)

    def _choose(self, model: nn.Module) -> list[nn.Module]:
        return matching(model, self.mod_filter) if self.mods is None else list(self.mods)

    def _attach(self, model: nn.Module, f: HookFunction) -> list[nn.Module]:
        modules = self._choose(model)
        if not modules:
            warn_of_no_match(self)
        self.hooks = self._attached = Hooks(modules, f)
        for hook, name in zip(self.hooks, layer_names(model, modules)):
            hook.name = name
        return modules

    def before_fit(self, learn: Learner) -> None:
        @wraps(getattr(self.hookfunc, "func", self.hookfunc), updated=())
        def in_chosen_passes(*args: Any) -> None:
            if (self.on_train if learn.training else self.on_valid) and not learn.probing:
                self.hookfunc(*args)

        self._attach(learn.model, graph_safe(in_chosen_passes) if is_graph_safe(self.hookfunc) else in_chosen_passes)

    def cleanup_epoch(self, learn: Learner) -> None:
        for hook in self:
            if isinstance(hook, Record):  # a subclass may attach hooks of its own
                hook.series.unload()

    def cleanup_fit(self, learn: Learner) -> None:
        for hook in vars(self).pop("_attached", ()):
            hook.remove()

    def state_dict(self) -> dict[str, Any]:
        """What `append_stats` has recorded. Attributes that other functions set on the hooks are not saved."""
        return {"names": [hook.name for hook in self], "series": [hook.series.state_dict() for hook in self]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`."""
        check_same_layers(self, state["names"], [hook.name for hook in self])
        for hook, series in zip(self, state["series"]):
            hook.load_series(series)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.hooks)

    def __len__(self) -> int:
        return len(self.hooks)

    def __getitem__(self, index: Any) -> Any:
        return self.hooks[index]

    def __bool__(self) -> bool:
        return True  # with no hooks yet it is still a callback, as in `if stats: cbs.append(stats)`


class HooksCB(HooksCallback):
    """A `HooksCallback` that by default watches the model's direct children, in training and in validation."""

    def __init__(
        self,
        f: HookFunction,
        mod_filter: ModuleFilter = None,
        on_train: bool = True,
        on_valid: bool = True,
        mods: Any = None,
    ) -> None:
        super().__init__(f, mod_filter, on_train, on_valid, mods)

    def _choose(self, model: nn.Module) -> list[nn.Module]:
        return as_modules(model) if self.mods is None and self.mod_filter is None else super()._choose(model)
