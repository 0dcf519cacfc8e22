"""Storage for a row of numbers a step."""

from __future__ import annotations

from array import array
from typing import Any

import torch
from torch import Tensor

BLOCK = 256


class Series:
    """Rows of equal length, each with the step at which it was taken.

    Rows are copied into blocks, as thousands of tiny tensors among large, short-lived ones fragment the heap.
    The block being filled stays on the rows' device, so only a full block or a read waits for it.
    """

    def __init__(self) -> None:
        self.steps = array("q")
        self._blocks: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.steps)

    def append(self, row: Tensor, step: int) -> None:
        """Add a copy of `row`."""
        place = len(self) % BLOCK
        if not place:
            with torch.inference_mode(False):  # a block begun in that mode could not be written outside it
                self._blocks.append(torch.zeros(BLOCK, len(row), device=row.device))
        elif self._blocks[-1].device != row.device:  # after a resume, or a move of the model
            self._blocks[-1] = self._blocks[-1].to(row.device)
        self._blocks[-1][place] = row
        self.steps.append(step)
        if place == BLOCK - 1:
            self._blocks[-1] = self._blocks[-1].cpu()

    def table(self, start: int = 0) -> Tensor:
        """A copy of the rows from `start` on, on the CPU."""
        blocks = enumerate(self._blocks[start // BLOCK :], start // BLOCK)
        parts = [block[max(start - i * BLOCK, 0) : len(self) - i * BLOCK].cpu() for i, block in blocks]
        return torch.cat(parts) if parts else torch.zeros(0, 0)

    def state_dict(self) -> dict[str, Any]:
        """The rows and their steps."""
        return {"rows": self.table(), "steps": torch.tensor(self.steps, dtype=torch.int64)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replace the content with that of `state_dict()`."""
        rows = state["rows"].cpu()
        padded = torch.cat([rows, rows.new_zeros(-len(rows) % BLOCK, rows.shape[1])])
        self.steps, self._blocks = array("q", state["steps"].tolist()), list(padded.split(BLOCK)) if len(rows) else []
