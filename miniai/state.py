"""Seeds, and taking and restoring the state of models, optimizers, loaders and random generators."""

from __future__ import annotations

import os
import random
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from miniai.callback import Callback, World
from miniai.tensors import map_leaves

if TYPE_CHECKING:
    from miniai.learner import Learner

__all__ = ["set_seed"]

_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)


def set_seed(seed: int, deterministic: bool = False) -> None:
    """Seed Python, numpy and torch on all devices. `deterministic` also restricts torch to repeatable algorithms."""
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not repeatable without it
    if deterministic != torch.are_deterministic_algorithms_enabled():  # the call imports torch's compiler
        torch.use_deterministic_algorithms(deterministic)
    seed_generators(seed)


def seed_generators(seed: int) -> None:
    """Seed every global random generator."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def generator_state(generator: Any) -> Any:
    """The state of a Python, numpy or torch generator, as data that loads with `weights_only=True`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    state = generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    return map_leaves(lambda leaf: leaf.tolist() if isinstance(leaf, np.ndarray) else leaf, state)


def set_generator_state(generator: Any, state: Any) -> None:
    """Undo what `generator` has drawn since `generator_state`."""
    if isinstance(generator, torch.Generator):
        generator.set_state(state)
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _global_generators() -> dict[str, Any]:
    generators = {"python": random, "numpy": np.random, "torch": torch.default_generator}
    if torch.cuda.is_available():
        torch.cuda.init()
        generators |= {f"cuda:{i}": generator for i, generator in enumerate(torch.cuda.default_generators)}
    if torch.backends.mps.is_available():
        generators["mps"] = torch.mps._get_default_mps_generator()
    return generators


def rng_state() -> dict[str, Any]:
    """The state of every global random generator."""
    return {name: generator_state(generator) for name, generator in _global_generators().items()}


def set_rng_state(state: dict[str, Any]) -> None:
    """Restore `rng_state()`, for the generators that this machine has."""
    for name, generator in _global_generators().items():
        if name in state:
            set_generator_state(generator, state[name])


@contextmanager
def keeping_rng() -> Iterator[None]:
    """Undo all draws from the global random generators on leaving."""
    state = rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def _order_keepers(loader: Any) -> dict[str, Any]:
    """The objects whose counters and generators decide the order of a loader's next pass."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    parts = {
        "loader": loader,
        "dataset": getattr(loader, "dataset", None),
        "sampler": getattr(loader, "sampler", None),
        "batch_sampler": batch_sampler,
        "inner_sampler": getattr(batch_sampler, "sampler", None),
    }
    return {name: part for name, part in parts.items() if hasattr(part, "__dict__")}


def loader_state(loader: Any) -> dict[str, Any]:
    """The counters and private generators of a loader, its samplers and its data set."""
    return {
        part: {
            name: value if type(value) is int else generator_state(value)
            for name, value in vars(keeper).items()
            if isinstance(value, _GENERATORS) or type(value) is int
        }
        for part, keeper in _order_keepers(loader).items()
    }


def set_loader_state(loader: Any, state: dict[str, Any]) -> None:
    """Restore `loader_state(loader)`."""
    for part, keeper in _order_keepers(loader).items():
        for name, value in state.get(part, {}).items():
            if type(value) is int:
                vars(keeper)[name] = value
            elif isinstance(vars(keeper).get(name), _GENERATORS):
                set_generator_state(vars(keeper)[name], value)


def mark_trained(model: nn.Module) -> None:
    """Note on every module, outside its `state_dict`, that its weights are worth keeping."""
    for module in model.modules():
        vars(module)["_miniai_trained"] = True


def is_trained(module: nn.Module) -> bool:
    """Whether a Learner has trained or loaded this module."""
    return "_miniai_trained" in vars(module)


def shadow(stack: ExitStack, target: Any, name: str, value: Any) -> None:
    """Set an instance attribute until `stack` closes."""
    attributes = vars(target)
    if name in attributes:
        stack.callback(attributes.__setitem__, name, attributes[name])
    else:
        stack.callback(attributes.pop, name)
    attributes[name] = value


@contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    """Put each module back in its own mode, training or evaluation, on leaving."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _refill(container: Any, content: Any) -> None:
    container.clear()
    container.update(content) if isinstance(container, (dict, set)) else container.extend(content)


def _reset(tensor: Tensor, data: Tensor, values: Tensor, grad: Tensor | None, requires_grad: bool) -> None:
    if values.layout != torch.strided or not torch.equal(data, values):  # expanded tensors cannot be written
        data.copy_(values)
    tensor.grad = None
    tensor.data = data  # `.to()` may have pointed it elsewhere
    tensor.requires_grad_(requires_grad).grad = grad


@contextmanager
def preserved(*roots: Any) -> Iterator[None]:
    """Put `roots` back as they were on leaving, in place.

    Covers their attributes, and through them modules, optimizers, containers, generators and tensors: so weights,
    buffers, gradients, modes, hooks and devices.
    """
    undo: list[Callable[[], Any]] = []
    seen: set[int] = set()
    todo = [vars(root) if hasattr(root, "__dict__") else root for root in roots]
    while todo:
        x = todo.pop()
        if id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, Tensor):
            if x.is_leaf and not (nn.parameter.is_lazy(x) or x.is_meta or x.is_inference()):
                undo.append(partial(_reset, x, x.data, x.detach().clone(), x.grad, x.requires_grad))
                todo.append(x.grad)
        elif isinstance(x, (nn.Module, torch.optim.Optimizer)):
            if getattr(x, "has_uninitialized_params", bool)():  # a lazy layer's first call cannot be undone
                undo.append(partial(setattr, x, "training", vars(x)["training"]))
            else:
                todo.append(vars(x))
        elif isinstance(x, _GENERATORS):
            undo.append(partial(set_generator_state, x, generator_state(x)))
        elif isinstance(x, (dict, list, set, deque)):
            undo.append(partial(_refill, x, dict(x) if isinstance(x, dict) else list(x)))
            todo.extend(x.values() if isinstance(x, dict) else x)
        elif isinstance(x, tuple):
            todo.extend(x)
    try:
        yield
    finally:
        for action in undo:
            action()


@contextmanager
def probing(learn: Learner, restore_rng: bool = False) -> Iterator[None]:
    """Let a probe fit `learn` freely, and put everything back afterwards.

    Inside, `learn.cbs` is a new list of what each callback's `for_probe` gives, `learn.probing` is true, and each
    process works alone. `restore_rng` also undoes the random draws and the loaders' own counters.
    """
    cbs = [probe for cb in learn.cbs if (probe := cb.for_probe() if isinstance(cb, Callback) else cb) is not None]
    with ExitStack() as stack:
        stack.callback(_refill, vars(learn), dict(vars(learn)))
        stack.enter_context(preserved(learn.model, learn.loss_func, learn.opt, *cbs))
        if restore_rng:
            stack.enter_context(keeping_rng())
            for loader in (getattr(learn.dls, "train", None), getattr(learn.dls, "valid", None)):
                stack.callback(set_loader_state, loader, loader_state(loader))
                if getattr(loader, "persistent_workers", False):  # they hold random state too: use fresh ones
                    stack.callback(setattr, loader, "_iterator", loader._iterator)  # type: ignore[union-attr]
                    loader._iterator = None  # type: ignore[union-attr]
        learn.cbs, learn.probing, learn.world, learn.batches = cbs, True, World(), ()
        yield
