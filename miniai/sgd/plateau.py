"""Finding the score that `ReduceLROnPlateau` steps on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from miniai.callback import World
from miniai.callbacks.meters import Mean

if TYPE_CHECKING:
    from miniai.learner import Learner


class PlateauFeed:
    """Steps a `ReduceLROnPlateau` once an epoch, on the validation pass, or on the training pass where none follows."""

    def __init__(self, scheduler: ReduceLROnPlateau, monitor: str, learn: Learner) -> None:
        self.scheduler, self.loss = scheduler, Mean()
        self.metric = None if monitor == "loss" else _find_metric(learn, monitor)
        self.unused: float | None = None  # a training pass's score, until it is clear that no validation follows
        self.world = World()

    def start_pass(self, learn: Learner) -> None:
        self.world = learn.world
        self.loss.reset()

    def leave_pass(self) -> None:
        self.world = World()

    def start_batch(self, learn: Learner) -> None:
        if learn.training:
            self._step()

    def add_batch(self, learn: Learner) -> None:
        if self.metric is None and not learn.world.filling_in:
            self.loss.update(learn.loss, learn.n_samples)

    def end_pass(self, learn: Learner) -> None:
        if self.metric is None:
            self.unused = self.loss.over(learn.world)
        else:
            self.unused = float(self.metric.compute())  # MetricsCB gives every process the same value
        if not learn.training:
            self._step()

    def _step(self) -> None:
        if self.unused is not None:
            self.scheduler.step(self.unused)
            self.unused = None

    def state_dict(self) -> dict[str, Any]:
        return {"tallies": self.world.gather(self.loss.tally()), "unused": self.unused}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loss.reset()
        self.unused = state["unused"]
        if len(state["tallies"]) == self.world.size:  # else it was saved between passes, or is loaded before one
            self.loss.total, self.loss.weight = state["tallies"][self.world.rank]


def _find_metric(learn: Learner, name: str) -> Any:
    known = {key: metric for cb in learn.cbs for key, metric in getattr(cb, "all_metrics", {}).items()}
    if name not in known:
        raise ValueError(
            f"The schedule monitors `{name}`, but this fit has only {sorted({*known, 'loss'})}. "
            f"Name one of those, or add MetricsCB({name}=...)."
        )
    return known[name]
