"""Running a table's transform once, and keeping the result as tensors."""

from __future__ import annotations

from torch import Tensor

from miniai.datasets.collate import UnevenError
from miniai.datasets.resident import TensorRows
from miniai.datasets.tables import TableBatches
from miniai.state import keeping_rng, rng_state
from miniai.tensors import leaves

_TRIAL_ROWS = 8
_TRIALS = 20  # one coin toss a batch, from a generator of the transform's own, passes this one time in 500,000


def cached_rows(source: TableBatches, batch_size: int, max_bytes: int) -> TensorRows | None:
    """The transformed table as tensors, or None if that would take more than `max_bytes`."""
    n = len(source)
    trial = _repeatable_batch(source, list(range(min(n, _TRIAL_ROWS))))
    if n * sum(part[0].nbytes for part in trial.values()) > max_bytes:
        return None
    tensors = {name: part.new_empty(n, *part.shape[1:]) for name, part in trial.items()}
    for start in range(0, n, batch_size):
        for name, part in _batch(source, list(range(start, min(start + batch_size, n)))).items():
            place = tensors[name][start : start + batch_size]
            if part.shape != place.shape:
                raise UnevenError.of(name)
            place.copy_(part)
    return TensorRows(list(tensors.values()), names=None if source.layout.as_tuple else list(tensors))


def _batch(source: TableBatches, indices: list[int]) -> dict[str, Tensor]:
    """A transformed batch, whose making must draw nothing from the global random generators."""
    with keeping_rng():
        before = rng_state()
        batch = source.layout.stack(source.read(indices))
        _refuse_change(before, rng_state())
    if loose := [name for name, part in batch.items() if not isinstance(part, Tensor)]:
        raise ValueError(f"cache=True keeps only tensors, and the columns {loose} are not. Choose with `columns=`.")
    return batch


def _repeatable_batch(source: TableBatches, indices: list[int]) -> dict[str, Tensor]:
    first = _batch(source, indices)
    for _ in range(_TRIALS - 1):
        _refuse_change(first, _batch(source, indices))
    return first


def _refuse_change(before: object, after: object) -> None:
    if not all(map(_same, leaves(before), leaves(after))):
        raise ValueError(
            "The table's transform is random, and cache=True would freeze one draw for all epochs. "
            "Leave out `cache`, or move the random part to a BatchTransformCB."
        )


def _same(a: object, b: object) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())
    return a == b
