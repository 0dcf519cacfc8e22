"""How the columns of a `datasets` table become a batch."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from miniai.datasets.collate import UnevenError, stack_column
from miniai.datasets.columns import columns_of, features_of, is_mask, is_table, pick_columns, picture_columns
from miniai.datasets.images import WHITES, ImageFormat, as_pixels, count_channels, in_8_bits, peak_of, white_for
from miniai.datasets.pixels import format_of, small_pngs, view_pixels
from miniai.datasets.resident import TensorRows, as_column, scale_pixels, view_images
from miniai.tensors import leaves

PROBE_ROWS = 64


def _is_pil(value: Any) -> bool:
    return hasattr(value, "getbands")


def _is_text(values: Any) -> bool:
    """Whether a column holds text or lists of words, by its first value that is not missing."""
    return isinstance(next((leaf for leaf in leaves(values) if leaf is not None), ""), str)


def as_rows(columns: Mapping[str, Any], names: Sequence[str]) -> list[dict[str, Any]]:
    """The columns `names` as a dict for each row."""
    return [dict(zip(names, row)) for row in zip(*(columns[name] for name in names))]


@dataclass
class Layout:
    """How the columns of a table become a batch: which of them, in what form, and joined by what."""

    features: Mapping[str, Any]
    columns: Sequence[Any] | None  # names, and tuples of names that are joined into one matrix
    as_tuple: bool
    collate_fn: Callable[[list], Any] | None
    channels: dict[str, int]  # of each picture column, so that a batch of grey images matches the others
    whites: dict[str, int | None]  # of each picture column of more than 8 bits, so that all are on one scale

    @classmethod
    def of(cls, tables: list[Any], columns: Sequence[Any] | None, as_tuple: bool, collate_fn: Any) -> Layout:
        """The layout for the splits `tables`, of which the first is for training."""
        features = features_of(tables[0])
        columns = columns and [name if isinstance(name, str) else tuple(name) for name in columns]
        if (collate_fn or not as_tuple) and any(isinstance(name, tuple) for name in columns or ()):
            raise ValueError("Joined columns have no name, so they need tuple batches, and no `collate_fn`.")
        if hasattr(tables[0], "__len__") and not is_table(tables[0]) and as_tuple and not collate_fn:
            columns = columns or list(features)  # plain rows have no types to choose by
        layout = cls(features, columns, as_tuple, collate_fn, {}, {})
        for name in picture_columns(features, features) if is_table(tables[0]) else ():
            if features[name].decode:
                head = list(_images_of(tables[0], name, slice(PROBE_ROWS)))
                layout.channels[name] = max(map(count_channels, head), default=1)
                if white_for(map(peak_of, head)):
                    every = (image for table in filter(is_table, tables) for image in _images_of(table, name))
                    layout.whites[name] = white_for(map(peak_of, every))
        return layout

    def image_format(self, table: Any) -> ImageFormat | None:
        """How to read a file as `table`'s first input, if `load_images` made that and nothing has altered it."""
        if not is_table(table) or table.format["type"] or self.collate_fn:
            return None
        first = self.pick(table.column_names)[0]
        is_as_stored = first in self.channels and not self.features[first].mode
        return format_of(table.with_format("arrow")[:1].column(first)) if is_as_stored else None

    def pick(self, available: Sequence[str]) -> Sequence[Any]:
        """The batch's columns, in order."""
        if self.columns is None:
            return pick_columns(self.features, available) if self.as_tuple and not self.collate_fn else available
        if missing := [name for name in leaves(self.columns) if name not in available]:
            raise ValueError(f"`columns` names {missing}, but the table has only {list(available)}.")
        return self.columns

    def stack(self, batch: Mapping[str, Any]) -> dict[Any, Any]:
        """The chosen columns of Python values, each stacked."""
        names = list(batch)
        if self.columns is None and self.features and not set(names) <= set(self.features):
            names = [name for name in names if not _is_pil(batch[name][0])]  # a transform made new columns of them
        stacked = {}
        for name in self.pick(names):
            if isinstance(name, tuple):
                stacked[name] = _joined({part: stack_column(batch[part], part) for part in name})
            elif not _is_pil(batch[name][0]):
                stacked[name] = stack_column(batch[name], name)
            elif is_mask(name):
                stacked[name] = _stack_masks(batch[name], len(batch[name]), name).long()
            else:
                channels = self.channels.get(name) or max(map(count_channels, filter(None, batch[name])))
                images = view_images(self._pixels(batch[name], len(batch[name]), name, channels))
                # `contiguous()` would leave one channel with strides that convolutions take for channels-last.
                stacked[name] = scale_pixels(images.clone(memory_format=torch.contiguous_format))
        return stacked

    def _pixels(self, images: Iterable[Any], n: int, name: str, channels: int) -> np.ndarray:
        """`n` PIL images as uint8 (N, H, W, C)."""

        def pixels(image: Any) -> np.ndarray:
            if count_channels(image) > channels:
                raise ValueError(
                    f"Column {name!r} starts with grey images, but also holds colour ones. "
                    f"Give it one mode: `.cast_column({name!r}, datasets.Image(mode='RGB'))`."
                )
            return as_pixels(in_8_bits(image, channels, self.whites.get(name, WHITES[-1])))

        return stack_images(pixels, images, n, name)

    def batch(self, columns: Mapping[str, Any]) -> Any:
        """The finished batch, from columns of Python values."""
        if self.collate_fn is not None:
            names = self.pick(list(columns))
            if self.columns is None and "input_ids" in names and hasattr(self.collate_fn, "tokenizer"):
                # A tokenizer's collator makes a tensor of every column, and the text is in `input_ids` already.
                names = [name for name in names if not _is_text(columns[name])]
            return self.collate_fn(as_rows(columns, names))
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
        tensors = [self._tensor(table, name) for name in names]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return None
        masks = set(columns_of("Image", self.features, names)) - set(pictures)
        images = [i for i, name in enumerate(names) if name in pictures]
        labels = [i for i, name in enumerate(names) if name in masks or (i and tensors[i].dtype == torch.uint8)]
        return TensorRows(tensors, images, [i for i in labels if i not in images], None if self.as_tuple else names)

    def _tensor(self, table: Any, name: Any) -> Any:
        if isinstance(name, tuple):
            return _joined({part: self._tensor(table, part) for part in name})
        column, feature = table.column(name), self.features[name]
        if not columns_of("Image", self.features, [name]):
            array = _numbers(column.combine_chunks())
            return as_column(array) if array is not None else stack_column(column.to_pylist(), name)
        if not feature.decode:
            return None
        if is_mask(name):
            return _stack_masks(decoded_images(column, feature), len(column), name)
        pixels = plain_pixels(column, feature)
        channels = self.channels.get(name) or max(map(count_channels, filter(None, decoded_images(column, feature))))
        if pixels is None or pixels.shape[3] != channels:
            pixels = self._pixels(decoded_images(column, feature), len(column), name, channels)
        return view_images(pixels)


def _joined(columns: Mapping[str, Any]) -> Tensor:
    """Columns of numbers, or of lists of them, side by side as one matrix of floats."""
    if others := [name for name, part in columns.items() if not isinstance(part, Tensor) or part.ndim > 2]:
        raise ValueError(
            f"Only numbers can be joined, and the columns {others} hold none. Leave them out, or number their values "
            "with `class_encode_column`."
        )
    return torch.column_stack([part.to(torch.get_default_dtype()) for part in columns.values()])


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


def plain_pixels(column: Any, feature: Any) -> np.ndarray | None:
    """An Arrow column's pixels, where the images need neither opening nor a change of mode."""
    if (pixels := view_pixels(column)) is None:
        return small_pngs(column, feature.mode)
    return pixels if feature.mode in (None, "L" if pixels.shape[3] == 1 else "RGB") else None


def decoded_images(column: Any, feature: Any) -> Iterator[Any]:
    """An Arrow column as PIL images, with None for a missing one."""
    return (feature.decode_example(value.as_py()) if value.is_valid else None for value in column)


def _images_of(table: Any, name: str, rows: slice = slice(None)) -> Iterator[Any]:
    return filter(None, decoded_images(table.with_format("arrow")[rows].column(name), table.features[name]))


def stack_images(convert: Callable[[Any], np.ndarray], images: Iterable[Any], n: int, name: str) -> np.ndarray:
    """Convert and stack `n` PIL images as they come, so that the first of another shape ends the work."""
    stacked = np.empty(0)
    for i, image in enumerate(images):
        if image is None:
            stack_column([image], name)  # raises the error for missing values
        array = convert(image)
        if not i:
            stacked = np.empty((n, *array.shape), array.dtype)
        if array.shape != stacked.shape[1:]:
            raise UnevenError.of(name)
        if array.dtype != stacked.dtype:  # masks of several depths
            stacked = stacked.astype(np.promote_types(stacked.dtype, array.dtype), copy=False)
        stacked[i] = array
    return stacked


def _stack_masks(images: Iterable[Any], n: int, name: str) -> Tensor:
    """PIL images of class numbers as (N, H, W), with their values as they are."""
    return as_column(stack_images(np.asarray, images, n, name))
