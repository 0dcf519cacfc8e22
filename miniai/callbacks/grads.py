"""Clipping, accumulating, changing and withholding gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from miniai.callback import Callback, CancelBatchException, Run
from miniai.replay import graph_safe, is_graph_safe
from miniai.tensors import listify, tensors_in

if TYPE_CHECKING:
    from miniai.learner import Learner


def trained_parameters(learn: Learner) -> list[Tensor]:
    """The tensors that the optimizer steps, or the model's parameters where it does not tell."""
    groups = getattr(learn.opt, "param_groups", None)
    return [p for group in groups for p in group["params"]] if groups else list(learn.model.parameters())


class CarriedGradients:
    """Earlier steps' gradients, such as `MomentumLearner`'s momentum, held aside while new ones are worked on."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        self._held = [p.grad for p in self.parameters]
        self._forget_new()

    def _forget_new(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def scale_new(self, factor: float) -> None:
        """Multiply the gradients that have come since."""
        if factor != 1 and (new := [p.grad for p in self.parameters if p.grad is not None]):
            torch._foreach_mul_(new, factor)

    def put_back(self, keep_new: bool = True) -> None:
        """Add the held gradients to the new ones, or put them in their place."""
        if not keep_new:
            self._forget_new()
        add_gradients(self.parameters, self._held)


def add_gradients(parameters: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    """Add each gradient to its parameter's, as backward would. A parameter that has none takes the tensor itself."""
    sums, terms = [], []
    for parameter, gradient in zip(parameters, gradients):
        if gradient is None:
            continue
        if parameter.grad is None:
            parameter.grad = gradient
        else:
            sums.append(parameter.grad)
            terms.append(gradient)
    if sums:
        torch._foreach_add_(sums, terms)


class GradClipCB(Callback):
    """Scale the gradients down so that their joint norm is at most `max_norm`."""

    def __init__(self, max_norm: float = 1.0) -> None:
        if not max_norm > 0:
            raise ValueError(f"GradClipCB(max_norm={max_norm}) would erase or reverse gradients. Give a norm above 0.")
        self.max_norm = max_norm

    def after_backward(self, learn: Learner) -> None:
        nn.utils.clip_grad_norm_(trained_parameters(learn), self.max_norm)


class GradAccumCB(Callback):
    """Step once every `n` batches, on the mean gradient of their samples. An epoch's last window may be shorter.

    The loss must be a mean over its batch. `learn.loss` is left as it is.
    """

    order = -200
    accumulates = True

    def __init__(self, n: int) -> None:
        if n < 1 or n != int(n):
            raise ValueError(f"GradAccumCB({n}): give a whole number of batches, 1 or more.")
        self.n = n
        self._carried: CarriedGradients | None = None

    def before_fit(self, learn: Learner) -> None:
        if sum(isinstance(cb, GradAccumCB) for cb in learn.cbs) > 1:
            raise ValueError("Two GradAccumCBs are attached. Keep one, with the number of batches in a step.")

    def around_batches(self, learn: Learner, run: Run) -> None:
        if not learn.training:
            return run()
        self._sizes: list[int] = []
        try:
            run()
            if self._sizes:
                learn.accumulating = False
                with suppress(CancelBatchException):
                    learn.update()
        finally:
            learn.accumulating = False
            self._close_window(keep=False)

    def around_compute(self, learn: Learner, run: Run) -> None:
        if not learn.training:
            return run()
        # The sum is kept in units of the latest batch's size, so that backward adds each batch with a weight of 1.
        size = learn.world.total(learn.n_samples)
        if self._carried is None:
            self._carried = CarriedGradients(trained_parameters(learn))
        else:
            self._carried.scale_new(self._unit / size)
        self._unit: int = size
        learn.accumulating = len(self._sizes) + 1 < self.n
        try:
            run()
        except BaseException:
            learn.accumulating = bool(self._sizes)
            if not self._sizes:
                self._close_window(keep=False)
            raise
        self._sizes.append(size)

    def around_update(self, learn: Learner, run: Run) -> None:
        self._close_window(keep=True)
        run()

    def _close_window(self, keep: bool) -> None:
        if self._carried:
            if keep:
                self._carried.scale_new(self._unit / sum(self._sizes))
            self._carried.put_back(keep)
        self._carried, self._sizes = None, []


def _named(owner: object, things: dict[str, Any], patterns: Iterable[str]) -> list[Any]:
    """The things whose names match a pattern such as `"*.bias"`. Every pattern must match one."""
    found = {}
    for pattern in patterns:
        matches = [thing for name, thing in things.items() if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            known = ", ".join(list(things)[:20]) + (", ..." if len(things) > 20 else "")
            raise ValueError(f"{type(owner).__name__}: nothing in the model is named {pattern!r}. It has {known}.")
        found.update({id(thing): thing for thing in matches})
    return list(found.values())


def _modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules(remove_duplicate=False) if name}


class GradHookCB(Callback):
    """During backward, replace the gradients of named parameters, or of named modules' outputs, with `f(gradient)`.

    `names` is one name or several, with `*` as a wildcard: `GradHookCB(torch.zeros_like, "*bias")`. A pattern that
    matches parameters means only those. `f` sees each batch's gradient, unscaled, and may change it in place.
    """

    def __init__(self, f: Callable[[Tensor], Tensor | None], names: str | Iterable[str]) -> None:
        self.f, self.names = f, listify(names)

    def before_fit(self, learn: Learner) -> None:
        def change(gradient: Tensor) -> Tensor:
            scale = learn.loss_scale
            own = gradient.clone() if scale is None else gradient.float() / scale
            changed = own if (result := self.f(own)) is None else result
            if scale is None:
                return changed
            # An overflow must stay visible to the loss scaler, whatever `f` makes of it.
            return torch.where(gradient.isfinite(), changed * scale, gradient).to(gradient.dtype)

        def watch(module: nn.Module, inputs: Any, output: Any) -> None:
            for tensor in tensors_in(output):
                if tensor.requires_grad:
                    tensor.register_hook(change)

        if is_graph_safe(self.f):
            graph_safe(change), graph_safe(watch)
        watch.observes = True  # type: ignore[attr-defined]
        self._hooks = ExitStack()
        for target in self._targets(learn.model):
            if isinstance(target, nn.Module):
                self._hooks.enter_context(target.register_forward_hook(watch))
            elif target.is_floating_point():
                trains = target.requires_grad  # a frozen one takes no hook, but may be thawed
                self._hooks.enter_context(target.requires_grad_().register_hook(change))
                target.requires_grad_(trains)

    def cleanup_fit(self, learn: Learner) -> None:
        vars(self).pop("_hooks", ExitStack()).close()

    def _targets(self, model: nn.Module) -> list[Any]:
        parameters = dict(model.named_parameters(remove_duplicate=False))
        targets = {}
        for pattern in self.names:
            of_parameters = any(fnmatchcase(name, pattern) for name in parameters)
            things = parameters if of_parameters else _modules(model) | parameters
            targets.update({id(target): target for target in _named(self, things, [pattern])})
        return list(targets.values())


class FreezeCB(Callback):
    """Hold modules still for the length of a fit: their weights, and their running statistics too.

    `modules` is a module, a name with `*` as a wildcard, or several of either.
    """

    order = -400

    def __init__(self, modules: nn.Module | str | Iterable[nn.Module | str]) -> None:
        self.modules = listify(modules)

    def _frozen(self, model: nn.Module) -> nn.ModuleList:
        given = [module for module in self.modules if not isinstance(module, str)]
        frozen = nn.ModuleList(given + _named(self, _modules(model), (m for m in self.modules if isinstance(m, str))))
        if not set(frozen.parameters()) <= set(model.parameters()):
            raise ValueError("FreezeCB was given a module of another model. Give this model's modules, or their names.")
        return frozen

    def before_fit(self, learn: Learner) -> None:
        self._thaw = [p for p in self._frozen(learn.model).parameters() if p.requires_grad]
        for parameter in self._thaw:
            parameter.requires_grad_(False)

    def around_batches(self, learn: Learner, run: Run) -> None:
        for module in self._frozen(learn.model).modules():
            if getattr(module, "track_running_stats", False):
                module.eval()
        run()

    def cleanup_fit(self, learn: Learner) -> None:
        for parameter in vars(self).pop("_thaw", ()):
            parameter.requires_grad_(True)
