"""Statistics of activations, batch by batch."""

from __future__ import annotations

import copy
from collections import Counter
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from miniai.activations import plots
from miniai.activations.callbacks import HooksCallback, check_same_layers
from miniai.activations.grads import GradStats
from miniai.activations.history import History, Trace, Updates, columns
from miniai.activations.hooks import Hook
from miniai.activations.layer import Layer, Traits, measure, traits_of
from miniai.activations.measure import MEAN, STATS, STD, distribution, first_tensor, mean_and_spread, real
from miniai.activations.series import Recorded, Series
from miniai.activations.steps import Stepping
from miniai.buffer import Buffer
from miniai.callback import Around
from miniai.parts import ModuleFilter
from miniai.replay import graph_safe, hand_over
from miniai.state.trained import is_trained
from miniai.tensors import as_number, split_batch, tensors_in

if TYPE_CHECKING:
    from miniai.diagnosis import Diagnosis
    from miniai.learner import Learner

MAX_CALLS = 128  # of one module in a batch; a recurrent cell may run thousands of times
INPUT = -1, 0  # among the keys of layers, that of the model's input

Key = tuple[int, int]  # a hook's place, and which call of its module in a batch this is, from 1


def _keep_row(hook: Any, row: Tensor) -> None:
    if isinstance(hook, Recorded):
        hook.series.append(row)
        return
    if not hasattr(hook, "stats"):  # a hook class of the user's own
        hook.stats = ([], [], [])
    for entries, column in zip(hook.stats, STATS):
        entries.append(row[column].cpu())


@graph_safe
def append_stats(hook: Any, mod: nn.Module, inp: Any, outp: Any, exact: bool = False) -> None:
    """A hook function that adds the output's mean, deviation and histogram to the three lists of `hook.stats`.

    The histogram has 40 bins of magnitude from 0 to 10; the last also counts all that is larger or not finite.
    Above 32,768 values it is estimated from a sample, unless `exact`. Of several outputs, the first tensor counts.
    """
    if (output := first_tensor(outp)) is not None:
        hand_over(partial(_keep_row, hook), distribution(real(output), exact)[0])


def get_hist(h: Any) -> Tensor:
    """A hook's histograms as an image: log(1 + count), bins by steps."""
    return torch.stack(h.stats[2], dim=1).float().log1p()


def get_min(h: Any) -> Tensor:
    """For each step, the share of a hook's values in the first bin: those of magnitude below 0.25."""
    counts = torch.stack(h.stats[2]).float()
    return counts[:, 0] / counts.sum(1)


class ActivationStats(HooksCallback, Stepping):
    """Record statistics of the chosen modules' outputs on training batches, to plot and to `diagnose()`.

    `mod_filter` and `mods` are as in `HooksCallback`. Iteration gives the layers in running order, each with a `name`
    and with `stats` as from `append_stats`; a module that runs three times in a batch gives three.
    `exact` counts every value in the histograms. `every=10` records the first ten batches and then each tenth,
    which a CUDA graph cannot replay.
    """

    _grads: GradStats | None = None

    def __init__(
        self, mod_filter: ModuleFilter = None, *, mods: Any = None, every: int = 1, exact: bool = False
    ) -> None:
        super().__init__(append_stats, mod_filter, mods=mods)
        self._set_every(every)
        self.exact = exact
        self._calls: Counter[Hook] | None = None  # counts each module's calls, while a recorded forward pass runs
        self._start([], [])

    def _start(self, hooks: list[Hook], traits: list[Traits]) -> None:
        self._watched, self._traits = list(hooks), traits
        self._places = {hook: place for place, hook in enumerate(hooks)}
        self._buffer = Buffer(self._take)
        self._layers: dict[Key, Layer] = {}
        self._inputs, self.hooks, self._n_batches = Series(self._buffer), [], 0
        self._fresh: bool | None = None
        self._latest_loss: tuple[int, Tensor] | None = None

    def before_fit(self, learn: Learner) -> None:
        if True in learn.passes:  # else the record of the last fit that trained stays
            modules = self._attach(learn.model, self._on_output if self.every == 1 else self._on_every_nth_output)
            self._start(self.hooks, list(traits_of(learn.model, modules)))
            self._record = learn.record
            self._grads = next((cb for cb in learn.cbs if isinstance(cb, GradStats)), None)

    def around_epoch(self, learn: Learner) -> Around:
        if self._fresh is None and learn.training:  # a checkpoint has been restored by now, and LSUV has not yet run
            self._fresh = not (learn.n_steps or is_trained(learn.model))
        yield

    def cleanup_fit(self, learn: Learner) -> None:
        super().cleanup_fit(learn)
        self._grads = copy.copy(self._grads)  # the record of this fit, also if the GradStats goes on to another

    @graph_safe
    def around_forward(self, learn: Learner) -> Around:
        if not learn.training:
            yield
            return
        self._rows: dict[Key, Tensor] = {}
        if self._is_due(self._step):
            self._calls = Counter()
            self._latest: Any = None, None, None  # the last module to be measured, its output and its row
            inputs = tensors_in(split_batch(learn.batch, learn.n_inp)[0])
            if (x := first_tensor([t for t in inputs if t.is_floating_point()])) is not None:
                self._rows[INPUT] = mean_and_spread(x.detach())
        try:
            yield
        finally:
            self._calls = self._latest = None  # so that other passes, such as checkpointing's, add no layers
            if rows := list(self._rows.values()):  # joined, so that a device makes one copy a batch
                sizes = {key: len(row) for key, row in self._rows.items()}
                hand_over(partial(self._add, sizes), torch.cat([row.to(rows[0].device) for row in rows]))
        if isinstance(learn.loss, Tensor):
            hand_over(lambda loss: setattr(self, "_latest_loss", (self._step, loss)), learn.loss.detach())

    @graph_safe
    def _on_output(self, hook: Hook, module: nn.Module, inputs: Any, output: Any) -> None:
        if self._calls is None or (x := first_tensor(output)) is None or self._calls[hook] == MAX_CALLS:
            return
        self._calls[hook] += 1
        place, (last, last_x, last_row) = self._places[hook], self._latest
        is_repeat = x is last_x and type(module) is nn.Sequential and len(module) and module[-1] is last
        row = last_row if is_repeat else measure(real(x), self._traits[place], self.exact)
        self._rows[place, self._calls[hook]], self._latest = row, (module, x, row)

    def _on_every_nth_output(self, *args: Any) -> None:
        """Not `graph_safe`: a replay would repeat one batch's choice of whether to record."""
        self._on_output(*args)

    def _add(self, sizes: dict[Key, int], rows: Tensor) -> None:
        for place, call in (key for key in sizes if key != INPUT and key not in self._layers):
            name = self._watched[place].name + ("" if call == 1 else f" #{call}")
            self._layers[place, call] = Layer(name, self._traits[place].scalable, self._buffer)
            self.hooks.append(self._layers[place, call])
        self._buffer.add((rows, sizes, self._step))

    def _take(self, entry: tuple[Tensor, dict[Key, int], int]) -> None:
        rows, sizes, step = entry
        values, start = rows.numpy(), 0
        for key, size in sizes.items():
            (self._inputs if key == INPUT else self._layers[key]).write(values[start : start + size], step)
            start += size

    def _recorded(self) -> list[Layer]:
        if not self.hooks:
            raise ValueError(
                "ActivationStats has recorded nothing. Pass it to a fit that trains, "
                "with a `mod_filter` that accepts a module that the model calls."
            )
        return self.hooks

    def history(self) -> History:
        """The statistics of the latest fit as plain arrays, which the diagnosis reads."""
        layers = [Trace.of(layer) for layer in self._recorded()]
        losses, rates = np.array(self._record.losses), np.nan_to_num(self._record.rates)
        if self._latest_loss and self._latest_loss[0] == len(losses):
            # The record lacks a batch that was cut short, and its loss may be the NaN that ended the fit.
            losses = np.append(losses, float(as_number(self._latest_loss[1])))
            rates = np.append(rates, rates[-1] if len(rates) else 0.0)
        input_steps, means, stds = columns(self._inputs, MEAN, STD)
        updates = None
        if (grads := self._grads) is not None and grads.steps:
            updates = Updates(grads.names, np.array(grads.steps), grads.grad_norms.numpy(), grads.update_ratios.numpy())
        return History(
            layers, np.arange(len(losses)), losses, rates, input_steps, means, stds, updates, bool(self._fresh)
        )

    def diagnose(self) -> Diagnosis:
        """Why the latest fit did not train: a list of findings, the root cause first. A healthy run gives none.

        Each has a `kind`, a `layer`, a `step`, the `evidence` and a `remedy`. With a `GradStats` in the same fit, it
        also finds layers that get no gradient, and updates that are too small or too large.
        """
        return import_module("miniai.diagnosis.statistics").diagnose(self.history())  # which builds on this package

    def color_dim(self, figsize: tuple[float, float] | None = None) -> None:
        """For each layer, show the histogram of magnitudes at every step as an image."""
        plots.histograms(self._recorded(), figsize)

    def dead_chart(self, figsize: tuple[float, float] | None = None) -> None:
        """For each layer, plot the share of values near zero, and of units that do not vary over a batch."""
        plots.dead_shares(self._recorded(), figsize)

    def plot_stats(self, figsize: tuple[float, float] | None = None) -> None:
        """Plot the means and the deviations of all layers: as lines, or for more than ten as heat maps."""
        plots.means_and_deviations(self._recorded(), figsize)

    def state_dict(self) -> dict[str, Any]:
        """All that is recorded."""
        return {
            "names": [hook.name for hook in self._watched],
            "n_batches": self._n_batches,
            "fresh": self._fresh,
            "layers": [(key, layer.state_dict()) for key, layer in self._layers.items()],
            "inputs": self._inputs.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`."""
        check_same_layers(self, state["names"], [hook.name for hook in self._watched])
        self._n_batches, self._fresh = state["n_batches"], state["fresh"]
        self._layers = {key: Layer(saved["name"], saved["scalable"], self._buffer) for key, saved in state["layers"]}
        for key, saved in state["layers"]:
            self._layers[key].load_state_dict(saved)
        self.hooks = list(self._layers.values())
        self._inputs.load_state_dict(state["inputs"])
