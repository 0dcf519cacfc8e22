"""Reading batches from a `datasets` table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miniai.datasets.collate import UnevenError, stack_column
from miniai.datasets.columns import columns_of, pick_columns, picture_columns
from miniai.datasets.images import count_channels, to_pixels
from miniai.datasets.pixels import as_pil_images, read_pixels
from miniai.datasets.resident import TensorRows, as_column, scale_pixels

PROBE_ROWS = 64


def _is_pil(value: Any) -> bool:
    return hasattr(value, "getbands")


def _as_rows(columns: Mapping[str, Any], names: Sequence[str]) -> list[dict[str, Any]]:
    return [dict(zip(names, row)) for row in zip(*(columns[name] for name in names))]


@dataclass
class Layout:
    """How the columns of a table become a batch: which of them, in what form, and joined by what."""

    features: Mapping[str, Any]
    columns: Sequence[str] | None
    as_tuple: bool
    collate_fn: Callable[[list], Any] | None
    channels: dict[str, int]  # of each picture column, so that a batch of grey images matches the others

    @classmethod
    def of(cls, table: Any, columns: Sequence[str] | None, as_tuple: bool, collate_fn: Any) -> Layout:
        """The layout for `table` and for its sibling splits."""
        features = table.features or {}
        names = [name for name in picture_columns(features, features) if features[name].decode]
        channels = {}
        for name in names if hasattr(table, "__len__") else ():
            head = table.with_format("arrow")[:PROBE_ROWS].column(name)
            channels[name] = max(map(count_channels, filter(None, _decoded(head, features[name]))), default=1)
        return cls(features, columns, as_tuple, collate_fn, channels)

    def pick(self, available: Sequence[str]) -> Sequence[str]:
        """The batch's columns, in order."""
        if self.columns is None:
            return pick_columns(self.features, available) if self.as_tuple and not self.collate_fn else available
        if missing := [name for name in self.columns if name not in available]:
            raise ValueError(f"`columns` names {missing}, but the table has only {list(available)}.")
        return self.columns

    def stack(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """The chosen columns of Python values, each stacked."""
        names = list(batch)
        if self.columns is None and self.features and not set(names) <= set(self.features):
            names = [name for name in names if not _is_pil(batch[name][0])]  # a transform made new columns of them
        stacked = {}
        for name in self.pick(names):
            if not _is_pil(batch[name][0]):
                stacked[name] = stack_column(batch[name], name)
            elif name in self.features and not picture_columns(self.features, [name]):
                stacked[name] = self.stack_masks(batch[name], name).long()
            else:
                stacked[name] = scale_pixels(self.stack_pictures(batch[name], name))
        return stacked

    def stack_pictures(self, images: Sequence[Any], name: str) -> Tensor:
        """PIL images as uint8 (N, C, H, W)."""
        if any(image is None for image in images):
            return stack_column(images, name)  # raises the error for missing values
        channels = max(self.channels.get(name, 1), *map(count_channels, images))
        if channels > self.channels.get(name, 3):
            raise ValueError(
                f"Column {name!r} starts with grey images, but also holds colour ones. "
                f"Give it one mode: `.cast_column({name!r}, datasets.Image(mode='RGB'))`."
            )
        pixels = stack_column([to_pixels(image, None, channels) for image in images], name)
        # `contiguous()` would leave one channel with strides that convolutions take for channels-last.
        return pixels.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def stack_masks(images: Sequence[Any], name: str) -> Tensor:
        """PIL images of class numbers as (N, H, W), with their values as they are."""
        return stack_column([None if image is None else np.asarray(image) for image in images], name)

    def batch(self, columns: Mapping[str, Any]) -> Any:
        """The finished batch, from columns of Python values."""
        if self.collate_fn is not None:
            return self.collate_fn(_as_rows(columns, self.pick(list(columns))))
        stacked = self.stack(columns)
        return tuple(stacked.values()) if self.as_tuple else stacked

    def collate(self, rows: list[Any]) -> Any:
        """The finished batch, from rows."""
        if not isinstance(rows[0], Mapping):
            return (self.collate_fn or torch.utils.data.default_collate)(rows)
        return self.batch({name: [row[name] for row in rows] for name in rows[0]})

    def rows(self, table: Any) -> TensorRows | None:
        """An Arrow table's chosen columns as tensors, or None if one is not made of numbers or images."""
        names = self.pick(table.column_names)
        pictures = picture_columns(self.features, names)
        tensors = [self._tensor(table.column(name), name) for name in names]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return None
        masks = set(columns_of("Image", self.features, names)) - set(pictures)
        images = [i for i, name in enumerate(names) if name in pictures]
        labels = [i for i, name in enumerate(names) if name in masks or (i and tensors[i].dtype == torch.uint8)]
        return TensorRows(tensors, images, [i for i in labels if i not in images], None if self.as_tuple else names)

    def _tensor(self, column: Any, name: str) -> Any:
        feature = self.features[name]
        if not columns_of("Image", self.features, [name]):
            array = _numbers(column.combine_chunks())
            return as_column(array) if array is not None else stack_column(column.to_pylist(), name)
        if not feature.decode:
            return None
        if not picture_columns(self.features, [name]):
            return self.stack_masks(list(_decoded(column, feature)), name)
        pixels = _plain_pixels(column, feature)
        if pixels is not None and pixels.shape[3] == self.channels.get(name, pixels.shape[3]):
            images = as_column(pixels).permute(0, 3, 1, 2)
            return images if pixels.shape[3] == 1 else images.contiguous()  # grey ones share the table's memory
        return _fill((self.stack_pictures([image], name)[0] for image in _decoded(column, feature)), len(column), name)


def _numbers(array: Any) -> np.ndarray | None:
    """An Arrow array of numbers, or of equally long lists of them, as one numpy array. None for anything else."""
    import pyarrow as pa

    array = getattr(array, "storage", array)
    if array.null_count:
        return None
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type) or pa.types.is_boolean(array.type):
        values = array.to_numpy(zero_copy_only=False)
        # As Python's ints would be collated; losses take no other width.
        return values.astype(np.int64) if values.dtype.kind in "iu" and values.dtype != np.uint8 else values
    if not hasattr(array, "value_lengths") or np.ptp(array.value_lengths().to_numpy()):
        return None
    inner = _numbers(array.flatten()) if len(array[0]) else None
    return None if inner is None else inner.reshape(len(array), -1, *inner.shape[1:])


def _plain_pixels(column: Any, feature: Any) -> np.ndarray | None:
    pixels = read_pixels(column)
    return pixels if pixels is not None and feature.mode in (None, "L" if pixels.shape[3] == 1 else "RGB") else None


def _decoded(column: Any, feature: Any) -> Iterator[Any]:
    return (feature.decode_example(value.as_py()) if value.is_valid else None for value in column)


def _fill(items: Iterator[Tensor], n: int, name: str) -> Tensor:
    """Stack `n` tensors as they come, so that the first of another shape ends the work."""
    first = next(items)
    stacked = first.new_empty(n, *first.shape)
    stacked[0] = first
    for i, item in enumerate(items, 1):
        if item.shape != first.shape:
            raise UnevenError.of(name)
        stacked[i] = item
    return stacked


def _exact_pixels(column: Any, feature: Any, name: str) -> np.ndarray:
    """The pixels from which `as_pil_images` makes the column's images again, unchanged."""

    def pixels(image: Any) -> Tensor:
        if image is None or image.mode not in ("L", "RGB") or image.has_transparency_data:
            raise UnevenError.of(name)
        return as_column(to_pixels(image))

    plain = _plain_pixels(column, feature)
    return plain if plain is not None else _fill(map(pixels, _decoded(column, feature)), len(column), name).numpy()


@dataclass
class Selection(Sequence):
    """Rows of a table, not yet read. Our loaders take them `as_batch`; any other `collate_fn` sees a list of dicts."""

    source: TableBatches
    indices: list[int]

    def as_batch(self) -> Any:
        """The finished batch, made with no step for each row."""
        source = self.source
        if source.is_plain and (rows := source.layout.rows(source.arrow(self.indices))) is not None:
            return rows.gather(torch.arange(len(rows)))
        return source.layout.batch(source.read(self.indices))

    @cached_property
    def _rows(self) -> list[dict[str, Any]]:
        columns = self.source.read(self.indices)
        return _as_rows(columns, list(columns))

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self._rows[index]


class TableBatches:
    """A map-style data set over a table, which reads, transforms and joins a whole batch at a time."""

    def __init__(self, table: Any, layout: Layout) -> None:
        self.format, self.features = table.format, table.features
        self.layout = replace(layout, channels={}) if self.format["type"] else layout  # a transform may change modes
        self.transform = self.format["format_kwargs"].get("transform")
        self.table = table.with_format("arrow") if self.transform or self.is_plain else table
        self.pixels: dict[str, np.ndarray] = {}
        self.others: Any = None  # the remaining columns, once the images are in `pixels`

    @property
    def is_plain(self) -> bool:
        """Whether the table has no transform or format, and its batches are joined the usual way."""
        return self.format["type"] is None and self.layout.collate_fn is None

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, index: int | slice) -> Mapping[str, Any]:
        chosen = range(len(self))[index]
        return self.read(list(chosen)) if isinstance(chosen, range) else Selection(self, [chosen])[0]

    def __getitems__(self, indices: Sequence[int]) -> Selection:
        return Selection(self, indices.tolist() if isinstance(indices, Tensor) else list(indices))

    def arrow(self, rows: Any) -> Any:
        """The `rows` as an Arrow table, without the columns that the table's format hides."""
        table = self.table[rows]
        return table if self.format["output_all_columns"] else table.select(self.format["columns"])

    def read(self, indices: list[int]) -> Mapping[str, Any]:
        """What the user's table gives for `indices`: its columns, decoded and transformed."""
        if not self.transform and not self.is_plain:
            return self.table[indices]
        rest = self.arrow(indices) if self.others is None else self.others.take(np.asarray(indices))
        values = self.features.decode_batch(rest.to_pydict())
        values |= {name: as_pil_images(pixels[indices]) for name, pixels in self.pixels.items()}
        if not self.transform:
            return values
        batch = self.transform({name: values.pop(name) for name in self.format["columns"]})
        if not isinstance(batch, Mapping):
            raise TypeError(
                f"The table's transform returned {type(batch).__name__}, not a dict of columns. "
                "Return the batch, or decorate the function with @inplace."
            )
        return {**batch, **values}

    def decoded_bytes(self) -> int:
        """The memory that the whole table takes with its images decoded, judged by its first rows."""
        head = self.arrow(slice(0, PROBE_ROWS))
        images = self._image_columns(head.column_names)
        size = head.drop_columns(images).nbytes
        for name in images:
            decoded = filter(None, _decoded(head.column(name), self.features[name]))
            size += sum(image.width * image.height * count_channels(image) for image in decoded)
        return size * len(self) // len(head)

    def decode_once(self) -> None:
        """Keep the images decoded, if they have one size and mode, so that only the transform runs on each batch."""
        table = self.arrow(slice(None))
        names = self._image_columns(table.column_names)
        self.pixels = {name: _exact_pixels(table.column(name), self.features[name], name) for name in names}
        self.others = table.drop_columns(names).combine_chunks()

    def _image_columns(self, names: list[str]) -> list[str]:
        return [name for name in columns_of("Image", self.features, names) if self.features[name].decode]

    # Spawned workers get a pickled copy. dill, which `datasets` uses too, also takes lambdas and notebook functions.

    def __getstate__(self) -> dict[str, Any]:
        import dill

        state = vars(self) | {"format": self.format | {"format_kwargs": {}}}
        return state | {"transform": dill.dumps(self.transform, recurse=True)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        import dill

        vars(self).update(state, transform=dill.loads(state["transform"]))
