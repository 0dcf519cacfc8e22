"""What makes up a run besides its model, and whether a saved one is the same as the one at hand."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from miniai.callbacks import snapshots
from miniai.callbacks.grads import trained_parameters
from miniai.callbacks.snapshots import Snapshot
from miniai.tensors import length_hint

if TYPE_CHECKING:
    from miniai.learner import Learner


def outside_the_model(learn: Learner) -> dict[str, Tensor]:
    """What is learnt besides the model: the state of a loss module, and whatever else the optimizer steps."""
    loss = learn.loss_func.state_dict(keep_vars=True) if isinstance(learn.loss_func, nn.Module) else {}
    own = set(learn.model.parameters())
    tensors = {f"loss_func {name}": t for name, t in loss.items() if isinstance(t, Tensor)}
    return tensors | {f"optimizer {i}": p for i, p in enumerate(trained_parameters(learn)) if p not in own}


def with_gradients(learn: Learner) -> dict[str, Tensor]:
    """The tensors whose gradients may carry momentum."""
    return dict(learn.model.named_parameters()) | outside_the_model(learn)


def stateful_callbacks(learn: Learner) -> dict[str, Any]:
    """The callbacks that have state, named by class: a second of one class is `Name 2`."""
    seen: Counter[str] = Counter()
    named = {}
    for cb in learn.cbs:
        if hasattr(cb, "state_dict") and hasattr(cb, "load_state_dict"):
            seen[name := type(cb).__name__] += 1
            named[name if seen[name] == 1 else f"{name} {seen[name]}"] = cb
    return named


def required_names(stateful: dict[str, Any]) -> list[str]:
    """The callbacks that a resumed run must have too."""
    return sorted(name for name, cb in stateful.items() if not getattr(cb, "optional_state", False))


def settings_of(learn: Learner) -> dict[str, Any]:
    """What must not change between a run and its continuation, by the name that an error gives it."""
    return {
        "learning rate": [float(group["lr"]) for group in getattr(learn.opt, "param_groups", ()) if "lr" in group],
        "optimizer": type(learn.opt).__name__,
        "number of training batches": length_hint(getattr(learn.dls, "train", None)),
        "number of processes": learn.world.size,
    }


def check_same_run(learn: Learner, saved: Snapshot, settings: dict[str, Any], path: Path) -> None:
    """Refuse a checkpoint that `learn` cannot continue exactly."""
    if "run" not in saved:
        raise ValueError(f"{path} holds weights but no run to resume. Use learn.load() and another folder.")
    run = saved["run"]
    snapshots.check_weights(learn.model, saved["model"], path)
    then = run["settings"] | {"set of callbacks with state": run["required"]}
    now = settings | {"set of callbacks with state": required_names(stateful_callbacks(learn))}
    for name, value in then.items():
        if (current := now[name]) != value:
            raise ValueError(
                f"Cannot resume {path}: the {name} was {value} and is now {current}. "
                "Restore it, or start a new run from these weights with learn.load() and another folder."
            )
