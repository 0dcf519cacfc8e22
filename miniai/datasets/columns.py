"""Deciding which splits and columns of a `datasets` table are trained on."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

from miniai.tensors import TARGET_KEYS

VALID_SPLITS = ("validation", "valid", "val", "test")
_ROW_NUMBERS = ("id", "idx", "index", "__index_level_0__")
_MASK_NAME = re.compile(r"(?<![a-z])(mask|label|annotation|seg|segmentation)s?(?![a-z])", re.IGNORECASE)


def pick_splits(dd: Any, train: str | None = None, valid: str | None = None) -> tuple[str, str | None]:
    """The names of the training and the validation split. With one split only, there is no validation."""
    if not isinstance(dd, Mapping):
        raise TypeError(
            f"Expected a DatasetDict, not {type(dd).__name__}. Split a single table with `.train_test_split(0.2)`."
        )
    train = train or "train"
    valid = valid or next((name for name in VALID_SPLITS if name in dd and name != train), None)
    if train not in dd or (valid not in dd and (valid is not None or len(dd) > 1)):
        raise ValueError(
            f"Cannot find the split to {'train' if train not in dd else 'validate'} on among {list(dd)}. "
            "Name the splits with `train=` and `valid=`."
        )
    return train, valid


def columns_of(kind: str, features: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of `names` whose feature is of the `datasets` class `kind`."""
    import datasets

    return [name for name in names if isinstance(features.get(name), getattr(datasets, kind))]


def picture_columns(features: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """The image columns that hold pictures. One that is named like a mask holds class numbers."""
    return [name for name in columns_of("Image", features, names) if not _MASK_NAME.search(name)]


def pick_columns(features: Mapping[str, Any], available: Iterable[str]) -> list[str]:
    """The columns of a tuple batch: the inputs, then the target."""
    names = every = list(available)
    if len(names) > 2:
        names = [name for name in names if name.lower() not in _ROW_NUMBERS]
    pictures = picture_columns(features, names)
    masks = [name for name in columns_of("Image", features, names) if name not in pictures]
    targets = [name for name in names if name in TARGET_KEYS] or columns_of("ClassLabel", features, names) or masks
    if len(names) <= 2:
        return sorted(names, key=lambda name: (name in targets, name not in pictures))
    if len(targets) == 1 and len(pictures) <= 1:
        return [name for name in pictures or names if name not in targets] + targets
    raise ValueError(
        f"Cannot tell the inputs and the target among the columns {every}. "
        "Name them in that order, as in `columns=['image', 'label']`."
    )


def class_names(features: Mapping[str, Any], columns: Iterable[str] | None) -> list[str] | None:
    """The names of the target's classes, if the table has them."""
    labelled = columns_of("ClassLabel", features, features if columns is None else list(columns)[-1:])
    labelled = [name for name in labelled if name in TARGET_KEYS] or labelled
    return list(features[labelled[0]].names) if len(labelled) == 1 else None
