"""Joining samples into batches."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

from miniai.datasets.resident import as_column
from miniai.tensors import split_batch


class UnevenError(ValueError):
    """The values of a column differ in shape, so they make no tensor."""

    @classmethod
    def of(cls, name: Any) -> UnevenError:
        """The error for the column `name`."""
        return cls(
            f"The values in column {name!r} differ in shape, so they cannot be stacked. Resize images in a transform "
            "or with load_images(size=...); for sequences, pass collate_fn=collate_padded."
        )


def inplace(f: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Make a transform of a function that changes its batch in place and returns nothing."""

    @wraps(f)
    def transform(batch: Any) -> Any:
        f(batch)
        return batch

    return transform


def stack_column(values: Any, name: Any) -> Any:
    """One column of a batch as a tensor. Floats that are not yet tensors become float32; text stays a list."""
    if isinstance(values, Tensor):
        return values
    if any(value is None for value in values):
        raise ValueError(f"Column {name!r} has missing values. Fill them, filter those rows, or leave the column out.")
    if isinstance(values[0], Mapping):
        return {key: stack_column([value[key] for value in values], key) for key in values[0]}
    try:
        if isinstance(values[0], Tensor):
            return default_collate(list(values))
        array = np.asarray(values.tolist() if getattr(values, "dtype", None) == np.object_ else values)
    except (RuntimeError, ValueError) as error:
        if isinstance(values[0], Tensor) and len({value.shape for value in values}) == 1:
            raise
        raise UnevenError.of(name) from error
    return as_column(array) if array.dtype.kind in "biufc" else list(values)


def collate_dict(ds: Any) -> Callable[[Sequence[Mapping[str, Any]]], tuple[Any, ...]]:
    """A `collate_fn` that joins the rows of the table `ds` into a tuple of its columns, in the table's order."""
    return partial(_collate_columns, list(ds.features))


def _collate_columns(names: list[str], rows: Sequence[Mapping[str, Any]]) -> tuple[Any, ...]:
    return tuple(stack_column([row[name] for row in rows], name) for name in names)


def collate_padded(samples: Sequence[Any], pad: float = 0, target_pad: int = -100) -> tuple[Any, ...]:
    """A `collate_fn` that joins `(sequence, *rest)` samples into `(padded, lengths, *rest)`; use `TrainCB(n_inp=2)`.

    `padded` is (batch, longest, ...), filled with `pad`. `lengths` is a list of Python ints, so it stays on the CPU,
    where packing needs it. Other sequences are padded too: an integer target with `target_pad`, which
    `cross_entropy` ignores. A sample may also be a bare sequence, or a dict, whose target goes last.
    """
    columns = [[as_column(value) for value in column] for column in zip(*map(_items, samples))]
    if not columns[0][0].ndim:
        raise ValueError("collate_padded needs a sequence as the first item of each sample, but found one number.")
    batch = []
    for column in columns:
        longest = max(column, key=torch.numel)
        if not longest.ndim:
            batch.append(torch.stack(column))
            continue
        is_class = column is columns[-1] and len(columns) > 1 and not longest.is_floating_point()
        dtype = torch.int64 if is_class and longest.dtype != torch.bool else longest.dtype
        # An empty list has no type or width of its own.
        sequences = [(item if item.numel() else longest[:0]).to(dtype) for item in column]
        fill = target_pad if is_class and dtype == torch.int64 else pad
        batch.append(pad_sequence(sequences, batch_first=True, padding_value=fill))
    return batch[0], [len(sequence) for sequence in columns[0]], *batch[1:]


def _items(sample: Any) -> Sequence[Any]:
    if isinstance(sample, Mapping):
        inputs, targets = split_batch(sample)
        return [*inputs, *targets]
    is_record = isinstance(sample, tuple) or (isinstance(sample, list) and sample and np.ndim(sample[0]))
    return sample if is_record else [sample]
