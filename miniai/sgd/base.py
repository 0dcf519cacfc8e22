"""What miniai's optimizers share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]


class GroupwiseOptimizer(Optimizer):
    """An optimizer that updates a whole parameter group at a time, in `_update`, and never writes into a gradient."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have gradients. Returns the loss from `closure`, which is called first."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                params = [p for p in group["params"] if p.grad is not None]
                grads = [p.grad for p in params]
                if any(grad.is_sparse or grad.is_complex() for grad in grads):
                    raise TypeError(f"{type(self).__name__} got a sparse or complex gradient. Use SGD for that layer.")
                if params:
                    self._update(group, params, grads)
        return loss

    def _update(self, group: Group, params: list[Tensor], grads: list[Tensor]) -> None:
        raise NotImplementedError

    def _buffers(self, params: list[Tensor], name: str, make: Callable[[Tensor], Tensor] = torch.zeros_like) -> Any:
        """The state `name` of each parameter, made on first use."""
        states = [self.state[p] for p in params]
        for p, state in zip(params, states):
            if name not in state:
                state[name] = make(p)
        return [state[name] for state in states]

    def _check(self, betas: tuple[float, float], **amounts: float) -> None:
        """Refuse betas outside [0, 1) and negative amounts."""
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"{type(self).__name__} got betas={betas}. Give two numbers from 0 to below 1.")
        for name, value in amounts.items():
            if not value >= 0:
                raise ValueError(f"{type(self).__name__} got {name}={value}. Give a number that is 0 or more.")
