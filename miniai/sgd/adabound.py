"""AdaBound and AMSBound (Luo et al. 2019, "Adaptive Gradient Methods with Dynamic Bound of Learning Rate")."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from miniai.sgd.base import Group, GroupwiseOptimizer


class AdaBound(GroupwiseOptimizer):
    """Adam whose rate for each weight is clipped to bounds that close in on `final_lr`, so that it turns into SGD.

    At step t the bounds are `final_lr * (1 - 1 / (gamma * t + 1))` and `final_lr * (1 + 1 / (gamma * t))`. A schedule
    scales them as it scales `lr`. `amsbound` divides by the largest second moment so far, as AMSGrad does.
    `weight_decay` is added to the gradient, as in Adam.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        final_lr: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.999),
        gamma: float = 1e-3,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsbound: bool = False,
    ) -> None:
        self._check(betas, lr=lr, final_lr=final_lr, gamma=gamma, eps=eps, weight_decay=weight_decay)
        if not lr:
            raise ValueError("AdaBound got lr=0, but its bounds scale by lr's ratio to this. Give the peak rate.")
        # `base_lr` lies in the groups, so copies and checkpoints keep it, and a group's own rate scales its bounds.
        defaults = {"lr": lr, "base_lr": lr, "final_lr": final_lr, "betas": betas, "gamma": gamma, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "amsbound": amsbound})

    def _update(self, group: Group, params: list[Tensor], grads: Any) -> None:
        beta1, beta2 = group["betas"]
        if group["weight_decay"]:
            grads = torch._foreach_add(grads, params, alpha=group["weight_decay"])
        means, squares = self._buffers(params, "exp_avg"), self._buffers(params, "exp_avg_sq")
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
        if group["amsbound"]:
            largest = self._buffers(params, "max_exp_avg_sq")
            torch._foreach_maximum_(largest, squares)
            squares = largest
        for p in params:
            self.state[p]["step"] = self.state[p].get("step", 0) + 1
        if not (group["lr"] and group["final_lr"]):
            return
        sizes, lowest, highest = zip(*(_limits(group, self.state[p]["step"]) for p in params))
        # Clipping size / divisor is clipping the divisor, which saves two passes over the weights.
        divisors = torch._foreach_sqrt(squares)
        torch._foreach_add_(divisors, group["eps"])
        torch._foreach_clamp_min_(divisors, lowest)
        torch._foreach_clamp_max_(divisors, highest)
        torch._foreach_addcdiv_(params, means, divisors, [-size for size in sizes])


def _limits(group: Group, step: int) -> tuple[float, float, float]:
    """Adam's step size, and the least and greatest divisor of it that keep the rate within the bounds."""
    beta1, beta2 = group["betas"]
    correction = math.sqrt(1 - beta2**step) / (1 - beta1**step)
    at_final = correction * group["base_lr"] / group["final_lr"]
    closing = group["gamma"] * step
    highest = at_final * (closing + 1) / closing if closing else math.inf
    return group["lr"] * correction, at_final * closing / (closing + 1), highest if highest < 1e38 else math.inf
