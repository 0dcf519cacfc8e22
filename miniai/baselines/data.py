"""The images that a config names, split for training and scoring."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from miniai.baselines.config import DataConfig, InputError
from miniai.datasets import DataLoaders, DataUnavailableError
from miniai.datasets.resident import as_column
from miniai.datasets.sources import image_arrays
from miniai.plot import CHANNELS

FASHION, SAMPLE = "fashion-mnist", "sample"
MAX_DEVICE_BYTES = 2**30  # more than this stays on the host, and leaves the device's memory to the model

Split = tuple[Tensor, Tensor]  # uint8 images (N, C, H, W), and their labels


@dataclass(frozen=True)
class Description:
    """What a run records of its data: enough to classify a new image, and to notice that the data has changed."""

    classes: list[str]
    shape: list[int]
    mean: list[float]
    std: list[float]
    checksum: int


@dataclass(frozen=True)
class Data:
    """Two splits in memory. `config` loads the same ones again, from any working directory."""

    config: DataConfig
    about: Description
    train: Split
    test: Split

    def loaders(self, batch_size: int, device: str) -> DataLoaders:
        """New loaders over the splits."""
        fits = self.train[0].nbytes + self.test[0].nbytes <= MAX_DEVICE_BYTES
        where = device if fits else "cpu"
        return DataLoaders.from_tensors(self.train, self.test, batch_size, where, class_names=self.about.classes)


def load_data(config: DataConfig, shape: list[int] | None = None) -> Data:
    """Read the source, and take the holdout and the limit from it. `shape` is that of a trained model's images."""
    path = Path(config.source).expanduser()
    if config.source not in (FASHION, SAMPLE) and config.source and path.exists():
        config = replace(config, source=str(path.resolve()))
    try:
        train, test, classes = _read(
            config.source, *((shape[1:], shape[0]) if shape else (config.size, config.channels))
        )
    except (OSError, ValueError) as error:
        if isinstance(error, DataUnavailableError) and config.fall_back_to_sample:
            print("Fashion-MNIST is neither here nor reachable, so this run uses the 6,000-image SAMPLE.", flush=True)
            return load_data(replace(config, source=SAMPLE), shape)
        raise InputError(f"`data.source`: {error}") from None
    if config.holdout:
        if config.holdout > len(train[1]) - 2:
            raise InputError(f"`data.holdout` is {config.holdout:,}, but there are {len(train[1]):,} training images.")
        test, train = _divide(train, config.holdout)
    if config.limit:
        train, test = _divide(train, config.limit)[0], _divide(test, config.limit)[0]
    checksum = 0
    for tensor in (*train, *test):
        checksum = zlib.crc32(tensor.contiguous().numpy().data, checksum)
    about = Description(list(classes), list(train[0].shape[1:]), *_moments(train[0]), checksum)
    return Data(config, about, train, test)


def _read(source: str, size: int | list[int] | None, channels: int | None) -> tuple[Split, Split, Any]:
    if not source:
        raise ValueError("it is empty. Give a folder or a name.")
    train, test, classes = image_arrays(source, size, channels)
    if (width := train[0].shape[2]) <= max(CHANNELS):  # the loaders could take the width for the channels
        raise ValueError(f"its images are only {width} pixels wide. Set a larger `data.size`.")
    first, second = ((as_column(x).permute(0, 3, 1, 2).contiguous(), as_column(y).long()) for x, y in (train, test))
    return first, second, classes


def _divide(split: Split, n: int) -> tuple[Split, Split]:
    """`n` rows and the rest. They are drawn, as a folder's are sorted by class, but the same in every run."""
    images, labels = split
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    return (images[order[:n]], labels[order[:n]]), (images[order[n:]], labels[order[n:]])


def _moments(images: Tensor) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation on a scale of 0 to 1, from counts, which need no copy in floats."""
    counts = torch.stack([channel.flatten().bincount(minlength=256) for channel in images.unbind(1)]).double()
    shares, levels = counts / counts.sum(1, keepdim=True), torch.arange(256).double() / 255
    mean = shares @ levels
    std = (shares * (levels - mean[:, None]) ** 2).sum(1).sqrt().clamp_min(1 / 255)  # a channel may be blank
    return mean.round(decimals=4).tolist(), std.round(decimals=4).tolist()
