"""Making batches of new data that are like those of the validation loader."""

from __future__ import annotations

import copy
from collections.abc import Generator, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from itertools import islice, zip_longest
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from miniai.callbacks.train import stated_n_inp
from miniai.datasets import ImageFormat, image_files
from miniai.datasets.order import check_batch_size
from miniai.datasets.resident import TensorRows, as_column, channels_first, scale_pixels, view_images
from miniai.datasets.tables import TableBatches
from miniai.datasets.threads import in_threads
from miniai.probes.missing import MISSING
from miniai.probes.probing import borrowed
from miniai.state import keeping_rng
from miniai.tensors import TARGET_KEYS, count_samples, length_hint, split_batch, tensors_in

if TYPE_CHECKING:
    from miniai.learner import Learner

BATCH_SIZE = 64  # for a learner with no loaders


class BatchForm:
    """What a learner's batches are like: their parts, their types, and how its images are read.

    `example` is the first batch of the validation loader, else of the training loader, or None if there is neither.
    """

    def __init__(self, learn: Learner) -> None:
        loader = getattr(learn.dls, "valid", None)
        if loader is None and length_hint(train := getattr(learn.dls, "train", None)):  # a stream could lose a batch
            loader = train
        self.example = None
        if loader is not None and not isinstance(loader, Iterator):
            with keeping_rng(), borrowed(loader, restore_order=True) as own:
                self.example = next(iter(own), None)
        self.n_inp = stated_n_inp(learn.cbs)
        self.image_format: ImageFormat | None = getattr(learn.dls, "image_format", None)
        self.scales_pixels = self.image_format is not None or _scales_pixels(getattr(loader, "dataset", None))
        usual_size = BATCH_SIZE if self.example is None else count_samples(self.example, self.n_inp)
        self.batch_size = getattr(loader, "batch_size", None) or usual_size

    def batches(self, data: Any, batch_size: int | None = None) -> Generator[Any, None, None]:
        """The batches of anything that `infer` takes. Each is made only when it is read."""
        size = self.batch_size if batch_size is None else batch_size
        check_batch_size(size)
        paths = [data] if isinstance(data, (str, PathLike)) else data
        if isinstance(paths, (list, tuple)) and paths and all(isinstance(path, (str, PathLike)) for path in paths):
            yield from map(self.completed, self._images(paths, size))
        elif isinstance(data, (tuple, Mapping)) or hasattr(data, "__array__"):
            yield from (self.completed(_rows(data, start, size)) for start in range(0, _length(data), size))
        elif not isinstance(data, Iterable) or isinstance(data, Dataset) or hasattr(data, "features"):
            raise TypeError(
                f"Cannot make batches of a {type(data).__name__}. Pass a tensor or an array, a tuple or a dict of "
                "them, the paths of images, or a loader. For a data set, that is DataLoader(data_set, batch_size)."
            )
        elif batch_size is not None:
            raise ValueError(
                "A loader makes its own batches. Leave out `batch_size`, or pass several inputs as a tuple."
            )
        else:
            yield from (self.completed(batch, convert=self.example is not None) for batch in data)

    def _images(self, paths: Sequence[Any], size: int) -> Iterator[Tensor]:
        if self.image_format is None:
            raise ValueError(
                "Strings are taken for paths of images, but the loaders have no `image_format` to read them by. Make "
                "the loaders from load_images with no transform, or pass tensors. Pass text after tokenizing it, or as "
                "(texts,) if the model or a transform does that."
            )
        if not (files := [file for path in paths for file in image_files(path)]):
            raise ValueError(f"There are no images in {', '.join(map(str, paths))}.")
        with closing(in_threads(self.image_format.pixels, files, "Reading images")) as images:
            while some := list(islice(images, size)):
                yield _as_batch(some)

    def completed(self, given: Any, convert: bool = True) -> Any:
        """`given` in the form of `example`, with `MISSING` for each part that it lacks."""
        example = (None,) * (self.n_inp + 1) if self.example is None else self.example
        parts = given if _has_parts(given, example) else [given]

        def part(value: Any, like: Any) -> Any:
            return self._converted(value, like) if convert else value

        if isinstance(example, MutableMapping):
            keys = sorted(example, key=lambda key: key in TARGET_KEYS)
            named = given if isinstance(given, Mapping) else dict(zip(keys, parts))
            batch: Any = copy.copy(example)  # for its type, and its order
            batch.update({key: part(named.get(key, MISSING), example.get(key)) for key in (*example, *named)})
        elif isinstance(example, (tuple, list)) and (isinstance(example[0], Mapping) or not isinstance(given, Mapping)):
            items = [part(value, like) for value, like in zip_longest(parts, example, fillvalue=MISSING)]
            batch = type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
        else:
            batch = part(parts[0], example)
        self._check_dimensions(batch)
        return batch

    def _converted(self, x: Any, like: Any) -> Any:
        """A copy of `x`, of the type and on the device of `like`, which is the same part of `example`."""
        if isinstance(x, Mapping):
            likes = like if isinstance(like, Mapping) else {}
            return {key: self._converted(value, likes.get(key)) for key, value in x.items()}
        if type(x) is tuple:
            are_alike = isinstance(like, (tuple, list)) and len(like) == len(x)
            return tuple(map(self._converted, x, like if are_alike else [None] * len(x)))
        if not isinstance(like, Tensor):
            is_array = like is None and isinstance(x, (Tensor, np.ndarray))
            return self._unless_pixels(as_column(x).clone()) if is_array else x
        if x is MISSING:
            return x
        try:
            x = torch.tensor(np.array(x)) if like.dtype == torch.float64 and not isinstance(x, Tensor) else x
            x = x if getattr(x, "dtype", None) is like.dtype else as_column(x)
        except (TypeError, ValueError) as error:
            raise ValueError(f"The data must be numbers in rows of one length, so pad any sequences: {error}") from None
        x = self._unless_pixels(x) if like.is_floating_point() else x
        loses_nothing = like.is_floating_point() or torch.promote_types(x.dtype, like.dtype) == like.dtype
        return x.to(like.device, like.dtype if loses_nothing else x.dtype, copy=True)

    def _unless_pixels(self, x: Tensor) -> Tensor:
        """`x` as it is, or uint8 images as the floats that the loader would make of them."""
        if x.dtype != torch.uint8 or x.ndim not in (3, 4):
            return x
        if not self.scales_pixels:
            raise ValueError(
                "The data is uint8, and the learner's loaders do not show how that becomes the model's input. Pass "
                "floats as they would give them, such as (N, C, H, W) from 0 to 1, or pass a loader."
            )
        x = channels_first(x, "data")
        if self.image_format is not None:
            return _as_batch([self.image_format.pixels(image) for image in x.permute(0, 2, 3, 1).cpu().numpy()])
        return scale_pixels(x)

    def _check_dimensions(self, batch: Any) -> None:
        given, usual = (next(tensors_in(split_batch(b, self.n_inp)[0][:1]), None) for b in (batch, self.example))
        if given is not None and usual is not None and given.ndim != usual.ndim:
            raise ValueError(
                f"The data gives a batch of shape {tuple(given.shape)}, but the loader's is {tuple(usual.shape)}. "
                "The first dimension counts the samples: pass one as x[None], and a list of them as torch.stack(xs)."
            )


def _as_batch(images: list[np.ndarray]) -> Tensor:
    """uint8 images (H, W, C) as floats (N, C, H, W) from 0 to 1."""
    return scale_pixels(view_images(np.stack(images)).clone(memory_format=torch.contiguous_format))


def _has_parts(batch: Any, example: Any) -> bool:
    """Whether a batch is a sequence of parts, rather than one input that is a sequence, such as of texts."""
    if not isinstance(batch, (tuple, list)) or not batch or isinstance(batch[0], str):
        return False
    first_is_sequence = isinstance(example, (tuple, list)) and isinstance(example[0], (tuple, list))
    return not first_is_sequence or isinstance(batch[0], (tuple, list))


def _scales_pixels(dataset: Any) -> bool:
    """Whether a loader's data set says that it turns uint8 images into floats from 0 to 1."""
    if isinstance(dataset, TableBatches):
        return dataset.is_plain and bool(dataset.layout.channels)
    return isinstance(dataset, TensorRows) and bool(dataset.images)


def _length(data: Any) -> int:
    """The number of rows in a column, or in a tuple or mapping of columns."""
    if not isinstance(data, (tuple, Mapping)):
        return length_hint(data) or 0
    lengths = [_length(column) for column in (data.values() if isinstance(data, Mapping) else data)]
    if len(set(lengths)) > 1:
        raise ValueError(f"The parts of the data have the lengths {lengths}. Each needs one row for each sample.")
    return max(lengths, default=0)


def _rows(data: Any, start: int, size: int) -> Any:
    """Some rows of a column, or of a tuple or mapping of columns."""
    if isinstance(data, Mapping):
        return {key: _rows(column, start, size) for key, column in data.items()}
    if isinstance(data, tuple):
        return tuple(_rows(column, start, size) for column in data)
    rows = getattr(data, "iloc", data)[start : start + size]
    return rows if isinstance(rows, (Tensor, list)) else np.asarray(rows)
