"""`step` and `zero_grad` of torch's optimizers, without the Python around their kernels.

In a small model's step that Python takes longer than the kernels do, and under a CUDA graph most of the time left.
Whatever is overridden, hooked or unusual goes to the optimizer's own method. The results have the same bits.
"""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_TORCHS_FILES = (str(Path(optim.__file__).parent), str(Path(torch.__file__).with_name("_compile.py")))


@lru_cache(maxsize=16)
def _is_torchs(f: Any, name: str) -> bool:
    """Whether `f` is torch's function `name`, inside none but torch's own wrappers."""
    if not (isinstance(f, FunctionType) and f.__code__.co_filename.startswith(_TORCHS_FILES)):
        return False
    return _is_torchs(f.__wrapped__, name) if hasattr(f, "__wrapped__") else f.__qualname__ == name


def _may_skip(method: Any, name: str) -> bool:
    f = getattr(method, "__func__", method)
    return isinstance(f, FunctionType) and _is_torchs(f, name) and not torch.autograd._profiler_enabled()


def zero_grad(opt: Any) -> None:
    """Do `opt.zero_grad()`."""
    if not _may_skip(method := opt.zero_grad, "Optimizer.zero_grad"):
        return method()
    for group in method.__self__.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(opt: Any) -> None:
    """Do `opt.step()`."""
    lists = [_fused_lists(opt, group) for group in opt.param_groups] if _is_plain_adam(opt) else [None]
    if None in lists:
        return opt.step()
    opt._opt_called = True  # a scheduler looks for this
    with torch.no_grad():
        for group, tensors in zip(opt.param_groups, filter(None, lists)):
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            torch._foreach_add_(tensors[-1], 1)
            kernel(*tensors, beta1=group["betas"][0], beta2=group["betas"][1], **settings)


def _is_plain_adam(opt: Any) -> bool:
    if type(opt) not in (optim.Adam, optim.AdamW) or hasattr(opt, "found_inf") or hasattr(opt, "grad_scale"):
        return False
    hooked = _global_optimizer_pre_hooks or _global_optimizer_post_hooks or opt._optimizer_step_post_hooks
    before = opt._optimizer_step_pre_hooks.values()
    return not hooked and all(hasattr(hook, "only_fuses") for hook in before) and _may_skip(opt.step, "Adam.step")


def _fused_lists(opt: Any, group: dict[str, Any]) -> tuple[list[Any], ...] | None:
    """What the fused kernel takes, if one call serves the group and its state has begun."""
    numbers = group["lr"], *group["betas"]
    if not group["fused"] or group["amsgrad"] or group["differentiable"] or any(map(torch.is_tensor, numbers)):
        return None
    parameters = [p for p in group["params"] if p.grad is not None]
    states = list(map(opt.state.get, parameters))
    if not all(states) or len({(p.device, p.dtype) for p in parameters}) != 1:
        return None
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    return parameters, [p.grad for p in parameters], means, squares, [], steps
