"""Labelled images from wherever people keep them, as tables of one size and mode."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from miniai.datasets.columns import VALID_SPLITS, columns_of, pick_columns, pick_splits, picture_columns
from miniai.datasets.fashion import FASHION_CLASSES, fashion_mnist_arrays, split_tables
from miniai.datasets.folders import scan_folder
from miniai.datasets.idx import Split, find_idx_files, read_splits
from miniai.datasets.images import Size, checked_shape, count_channels, file_pixels, opened, to_pixels
from miniai.datasets.pixels import in_threads, read_pixels

if TYPE_CHECKING:
    from datasets import DatasetDict

MAX_IMAGE_BYTES = 16 * 2**30
MAX_KEPT_SIDE = 512  # one camera's photos have one size, but far too large a one to train on
MAX_AUTO_SIDE = 224
VALID_SHARE = 0.2
_EXIF_ORIENTATION = 0x0112

Shape = tuple[int, int]


@dataclass
class _Images:
    """One split, before it has its final size and mode."""

    labels: np.ndarray
    forms: Callable[[], Iterator[tuple[int, int, int]]]  # the height, width and channels of each image
    read: Callable[[int, Shape, int], np.ndarray]
    pixels: np.ndarray | None = None  # all of them, where they are at hand


def load_images(source: str | Path, size: Size = None, channels: int | None = None) -> DatasetDict:
    """Labelled images as the tables `train` and `test`, with the columns `image` and `label`.

    `source` is "fashion-mnist", "sample", an MNIST-format folder, a folder of images by class, or a `datasets` name
    or folder. Where it has no validation split, a fixed fifth of each class is held out.

    Every image is scaled and cropped to `size`, a side or (height, width), and gets `channels`, 1 or 3. By default
    images of one size up to 512 pixels keep it, others get their median size within 224 pixels, and any colour makes
    all colour.
    """
    return split_tables(*image_arrays(source, size, channels))


def image_arrays(
    source: str | Path, size: Size = None, channels: int | None = None
) -> tuple[Split, Split, Sequence[str]]:
    """`load_images` as training and test `(images, labels)`, and the class names. Images are uint8 (N, H, W, C).

    Only a source that is a `datasets` table needs the slow import of `datasets`.
    """
    shape = checked_shape(size, channels)
    splits, class_names = _open(source)
    if shape is None or channels is None:
        heights, widths, depths = zip(*(form for split in splits for form in split.forms()))
        shape, channels = shape or _usual_shape(heights, widths), channels or max(depths)
    n = sum(len(split.labels) for split in splits)
    if (needed := n * shape[0] * shape[1] * channels) > MAX_IMAGE_BYTES:
        raise ValueError(
            f"The {n:,} images of {source} take {needed / 2**30:.0f} GiB at {shape[0]} x {shape[1]} pixels, over the "
            f"limit of {MAX_IMAGE_BYTES // 2**30} GiB. Give a smaller `size`."
        )
    arrays = [(_read_all(split, shape, channels), split.labels) for split in splits]
    train, test = arrays if len(arrays) == 2 else _hold_out(*arrays[0], source)
    return train, test, class_names


def _open(source: str | Path) -> tuple[list[_Images], Sequence[str]]:
    if source in ("fashion-mnist", "sample"):
        arrays = fashion_mnist_arrays(sample=source == "sample")
        return [_from_arrays(*split) for split in arrays], FASHION_CLASSES
    path = Path(source).expanduser()
    if files := find_idx_files(path):
        arrays = read_splits(files, path)
        count = 1 + max(int(labels.max()) for _, labels in arrays)
        is_fashion = count == 10 and "fashion" in str(Path(*files["train", "images"].resolve().parts[-3:])).lower()
        return [_from_arrays(*split) for split in arrays], FASHION_CLASSES if is_fashion else _numbered(count)
    if path.is_dir() and not _holds_tables(path):
        found, names = scan_folder(path)
        return [_from_files(*split) for split in found], names
    return _from_tables(_load_tables(source, path))


def _numbered(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _from_arrays(images: np.ndarray, labels: np.ndarray) -> _Images:
    pixels = images.reshape(*images.shape[:3], -1)

    def read(i: int, shape: Shape, channels: int) -> np.ndarray:
        from PIL import Image

        return to_pixels(Image.fromarray(pixels[i, ..., 0] if pixels.shape[3] == 1 else pixels[i]), shape, channels)

    return _Images(labels, lambda: iter([pixels.shape[1:]]), read, pixels)


def _from_files(paths: list[Path], labels: list[int]) -> _Images:
    def form(path: Path) -> tuple[int, int, int]:
        with opened(path) as image:
            # PNG decodes itself to look for late EXIF data, so ask only where the header has some.
            turned = "exif" in image.info and image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
            height, width = image.size if turned else image.size[::-1]
            return height, width, count_channels(image)

    return _Images(np.array(labels), lambda: map(form, paths), lambda i, *target: file_pixels(paths[i], *target))


def _holds_tables(folder: Path) -> bool:
    return any(any(folder.glob(name)) for name in ("dataset_dict.json", "state.json", "*.parquet", "*/*.parquet"))


def _load_tables(source: str | Path, path: Path) -> Any:
    import datasets

    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        loaded = datasets.load_from_disk(str(path))
        return loaded if isinstance(loaded, dict) else {"train": loaded}
    if path.is_dir():
        return datasets.load_dataset(str(path))
    kinds = '"fashion-mnist", "sample", a folder, or a `datasets` name such as "owner/name"'
    is_name = isinstance(source, str) and len(path.parts) <= 2 and source[:1].isalnum() and not path.is_absolute()
    if not is_name or path.exists() or (len(path.parts) == 2 and path.parent.is_dir()):
        raise FileNotFoundError(f"There is no folder {path}. A source of images is {kinds}.")
    try:
        return datasets.load_dataset(str(source))
    except (OSError, ValueError) as error:
        raise FileNotFoundError(
            f"There is no folder {path}, and `datasets` cannot load that name: {error}. A source of images is {kinds}."
        ) from error


def _from_tables(dd: Any) -> tuple[list[_Images], Sequence[str]]:
    train = next(iter(dd)) if len(dd) == 1 else pick_splits(dd, valid="train")[0]
    features = dd[train].features
    pictures = picture_columns(features, features)
    classes = columns_of("ClassLabel", features, features)
    # Of several class columns, as in CIFAR-100, the first is the finest.
    names = pictures + classes[:1] if classes and "label" not in features else pick_columns(features, features)
    if len(pictures) != 1 or len(names) != 2 or columns_of("Image", features, names[1:]):
        raise ValueError(f"The table needs one image column and one of classes, but has {dict(features)}.")
    image, label = names
    tables = [dd[name].with_format("arrow", columns=names)[:] for name in (train, *VALID_SPLITS) if name in dd]
    if len(dd) == 1:
        tables = tables[:1]
    values = [table.column(label).to_pylist() for table in tables]
    known = {value for column in values for value in column} - {None, -1}  # those mark unlabelled rows
    if not known or any(isinstance(value, (float, list, dict)) for value in known):
        raise ValueError(f"Column {label!r} holds no classes. They must be whole numbers or names.")
    order = range(features[label].num_classes) if label in classes else sorted(known)
    number = {value: i for i, value in enumerate(order)}
    splits: list[_Images] = []
    for table, column in zip(tables, values):
        labels = np.array([number.get(value, -1) for value in column])
        if (labelled := labels >= 0).any() and len(splits) < 2:
            images = table.column(image) if labelled.all() else table.column(image).filter(labelled)
            splits.append(_from_column(images, labels[labelled]))
    return splits, features[label].names if label in classes else [str(value) for value in order]


def _from_column(column: Any, labels: np.ndarray) -> _Images:
    from datasets import Image

    if (pixels := read_pixels(column)) is not None:
        return _from_arrays(pixels, labels)

    def decode(i: int) -> Any:
        return Image().decode_example(column[i].as_py())

    def forms() -> Iterator[tuple[int, int, int]]:
        return ((image.height, image.width, count_channels(image)) for image in map(decode, range(len(column))))

    return _Images(labels, forms, lambda i, *target: to_pixels(decode(i), *target))


def _usual_shape(heights: Sequence[int], widths: Sequence[int]) -> Shape:
    height, width = statistics.median_low(heights), statistics.median_low(widths)
    if len(set(zip(heights, widths))) == 1 and max(height, width) <= MAX_KEPT_SIDE:
        return height, width
    scale = min(1, MAX_AUTO_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _read_all(split: _Images, shape: Shape, channels: int) -> np.ndarray:
    if split.pixels is not None and split.pixels.shape[1:] == (*shape, channels):
        return split.pixels
    pixels = np.empty((len(split.labels), *shape, channels), np.uint8)

    def fill(part: slice) -> None:
        for i in range(len(pixels))[part]:
            pixels[i] = split.read(i, shape, channels)

    in_threads(fill, pixels)
    return pixels


def _hold_out(pixels: np.ndarray, labels: np.ndarray, source: str | Path) -> tuple[Split, Split]:
    """Split off a share of each class: the same images whatever the run's seed, so that runs can be compared."""
    order = np.random.RandomState(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    held = np.zeros(len(labels), bool)
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        if len(rows) > 1:
            held[rows[: max(1, round(VALID_SHARE * len(rows)))]] = True
    if not held.any():
        raise ValueError(f"No class of {source} has two images, so none can be held out to validate on. Add more.")
    return (pixels[~held], labels[~held]), (pixels[held], labels[held])
