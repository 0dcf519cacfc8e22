"""Finding the images and classes in a folder of images by class."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from miniai.datasets.columns import VALID_SPLITS

IMAGE_SUFFIXES = frozenset(
    (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".pgm", ".ppm")
)
_UNREADABLE_SUFFIXES = (".heic", ".heif")
_TRAIN_FOLDERS = ("train", "training")
_VALID_FOLDERS = (*VALID_SPLITS, "testing")
_TRAIN_WORD = re.compile("training|train")


def scan_folder(folder: Path) -> tuple[list[tuple[list[Path], list[int]]], list[str]]:
    """The files and labels of the training split and, if there is one, the validation split; and the class names."""
    subfolders = _by_plain_name(_subfolders(folder))
    train = next((subfolders[name] for name in _TRAIN_FOLDERS if name in subfolders), None)
    classes = _classes(train) if train else {}
    if classes:
        candidates = (_classes(subfolders[name]) for name in _VALID_FOLDERS if name in subfolders)
        splits = [classes, next(filter(None, candidates), {})]  # a test folder with no classes is unlabelled
    elif len(subfolders) == 1 and _subfolders(only := next(iter(subfolders.values()))):
        return scan_folder(only)  # an archive, unpacked into a folder of its own name
    else:
        splits = [_classes(folder), {}]  # "train" may be a class, beside "car" and "plane"
    names = list(splits[0])
    if len(names) < 2 or (train and not classes and subfolders.keys() <= {*_TRAIN_FOLDERS, *_VALID_FOLDERS}):
        raise ValueError(
            f"{folder} needs a subfolder of images for each of two or more classes, such as cat/1.jpg or "
            f"train/cat/1.jpg, but images were found in {names or 'none'}."
        )
    if unknown := sorted(splits[1].keys() - set(names)):
        raise ValueError(f"{folder} has validation images of {unknown}, which are not among the training classes.")
    number = {name: i for i, name in enumerate(names)}
    return [
        ([path for paths in split.values() for path in paths], [number[name] for name in split for _ in split[name]])
        for split in splits
        if split
    ], names


def _by_plain_name(folders: list[Path]) -> dict[str, Path]:
    """Folders by their lower-case names. Splits named alike, as `seg_train` and `seg_test` are, get plain names."""
    named = {path.name.lower(): path for path in folders}
    for name, path in named.items():
        if found := _TRAIN_WORD.search(name):
            before, after = name[: found.start()], name[found.end() :]
            valid = {split: named[like] for split in _VALID_FOLDERS if (like := before + split + after) in named}
            if valid and _subfolders(path):
                return {"train": path, **valid}
    return named


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def _subfolders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not _is_hidden(path.name) and path.is_dir())


def _classes(folder: Path) -> dict[str, list[Path]]:
    subfolders = _subfolders(folder)
    if [path.name for path in subfolders] == [folder.name]:  # an archive, unpacked into a folder of its own name
        return _classes(subfolders[0])
    return {path.name: files for path in subfolders if (files := sorted(_image_files(path)))}


def _image_files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _is_hidden(name)]
        paths = [Path(parent, name) for name in names if not _is_hidden(name)]
        if skipped := sum(path.suffix.lower() in _UNREADABLE_SUFFIXES for path in paths):
            warnings.warn(f"Left out {skipped} HEIC images in {parent}. Convert them to JPEG.", stacklevel=2)
        yield from (path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES)
