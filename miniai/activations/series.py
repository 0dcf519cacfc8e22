"""Storage for a row of numbers a step."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from miniai.activations.measure import STATS
from miniai.buffer import Buffer
from miniai.state import APPENDED
from miniai.tensors import def_device, map_tensors, tensors_in


class Series:
    """Rows of equal length on the CPU, each with the step at which it was taken.

    A row on a device waits in a buffer until something is read. Several series may share a `buffer` that their owner
    fills, and that calls their `write`.
    """

    def __init__(self, buffer: Buffer | None = None) -> None:
        self._buffer = buffer or Buffer(self._take)
        # One table with room to spare, as thousands of tiny tensors among large, short-lived ones fragment the heap.
        self._rows, self._steps = np.zeros((0, 0), np.float32), np.zeros(0, np.int64)
        self.n_written = 0

    def append(self, row: Tensor, step: int | None = None) -> None:
        """Add a row from any device. Its step is by default its own number."""
        self._buffer.add((row, step))

    def _take(self, entry: tuple[Tensor, int | None]) -> None:
        self.write(entry[0].numpy(), entry[1])

    def write(self, row: np.ndarray, step: int | None) -> None:
        """Add a row that has reached the CPU."""
        n = self.n_written
        if n == len(self._rows):
            size = n + n // 4 + 64
            rows, steps = np.empty((size, len(row)), np.float32), np.empty(size, np.int64)
            rows[:n], steps[:n] = self._rows.reshape(n, len(row)), self._steps
            self._rows, self._steps = rows, steps
        self._rows[n], self._steps[n], self.n_written = row, n if step is None else step, n + 1

    def __len__(self) -> int:
        self._buffer.flush()
        return self.n_written

    @property
    def steps(self) -> np.ndarray:
        """The step of each row. It is no copy."""
        n = len(self)
        return self._steps[:n]

    def table(self) -> Tensor:
        """The rows. It is no copy."""
        n = len(self)
        return torch.from_numpy(self._rows[:n])

    def state_dict(self) -> dict[str, Any]:
        """The rows and their steps, at a cost that does not grow with them."""
        return {APPENDED: {"rows": self.table(), "steps": torch.from_numpy(self.steps)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the content with that of `state_dict()`."""
        self._buffer.flush()
        self._rows, self._steps = (state[APPENDED][name].cpu().numpy().copy() for name in ("rows", "steps"))
        self.n_written = len(self._rows)


class Recorded:
    """What has a `name`, and `stats` as `append_stats` records them: a hook, or a layer of `ActivationStats`."""

    def __init__(self, name: str, buffer: Buffer | None = None) -> None:
        self.name, self.series = name, Series(buffer)
        self._stats: Any = None
        self._n_listed = 0

    @property
    def stats(self) -> Any:
        """`(means, deviations, histograms)`: lists of CPU tensors with an entry a batch, made when they are read."""
        if self._n_listed < len(self.series):
            rows = self.series.table()[self._n_listed :].clone()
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

    def state_dict(self) -> dict[str, Any]:
        """The rows, and the plain values that a hook function has `kept` in public attributes."""
        kept = {name: x for name, x in vars(self).items() if not name.startswith("_") and name != "name"}
        kept |= {} if self.series or self._stats is None else {"stats": self._stats}  # a function's own
        kept = {name: x for name, x in kept.items() if _is_plain(x)}
        on_device = [not tensor.is_cpu for tensor in tensors_in(kept)]
        return self.series.state_dict() | {"kept": kept, "on_device": on_device}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`."""
        self.series.load_state_dict(state)
        self._stats, self._n_listed = None, 0
        on_device = iter(state["on_device"])
        for name, value in map_tensors(lambda t: t.to(def_device) if next(on_device) else t, state["kept"]).items():
            setattr(self, name, value)


def _is_plain(x: Any) -> bool:
    """Whether a checkpoint would give `x` back as it is."""
    if type(x) in (list, tuple, dict):
        return all(map(_is_plain, x.items() if type(x) is dict else x))
    return x is None or type(x) in (bool, int, float, str) or isinstance(x, (Tensor, np.number))
