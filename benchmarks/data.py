"""What the data path costs: one training and one validation pass of the small CNN over Fashion-MNIST, on the CPU."""

from __future__ import annotations

import argparse
import gc
import io
import os
from collections.abc import Callable, Iterable
from operator import itemgetter
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision.transforms.functional import to_tensor

from benchmarks.harness import print_table, race, seconds, small_cnn
from miniai.datasets import FASHION_CLASSES, DataLoaders, fashion_mnist, fashion_mnist_arrays, inplace
from miniai.learner import Callback, DeviceCB, Learner, MetricsCB

BATCH_SIZE = 1024
TUTORIAL = "Tutorial way: PNG table, `to_tensor`, DataLoader with 2 workers, plain loop"


@inplace
def to_tensors(batch: dict[str, Any]) -> None:
    batch["image"] = [to_tensor(image) for image in batch["image"]]


def collate_pairs(rows: list[dict[str, Any]]) -> Any:
    return itemgetter("image", "label")(default_collate(rows))


def png_table(images: np.ndarray, labels: np.ndarray) -> datasets.Dataset:
    """A table as the hub serves it, with each image a PNG file."""
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files):
        Image.fromarray(image).save(file, "PNG")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(FASHION_CLASSES)))
    return datasets.Dataset.from_dict(
        {"image": [{"bytes": file.getvalue(), "path": None} for file in files], "label": labels}, features
    )


def plain_epoch(train: Iterable[Any], valid: Iterable[Any]) -> None:
    model = small_cnn()
    opt = torch.optim.SGD(model.parameters(), 0.05)
    for x, y in train:
        F.cross_entropy(model(x), y).backward()
        opt.step()
        opt.zero_grad()
    with torch.no_grad():
        for x, y in valid:
            F.cross_entropy(model(x), y)


def fit(dls: DataLoaders, *cbs: Callback) -> None:
    metrics = MetricsCB()
    metrics._log = lambda row: None
    Learner(small_cnn(), dls, F.cross_entropy, 0.05, cbs=[metrics, *cbs]).fit(1)


def resident_megabytes() -> float:
    """The memory that this process holds, on Linux."""
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def measure_loading(sample: bool) -> None:
    next(iter(DataLoaders.from_dd(fashion_mnist(sample=True), 8).train))  # so that no import is counted
    before = resident_megabytes()
    tables = fashion_mnist(sample=sample)
    dls = DataLoaders.from_dd(tables, BATCH_SIZE)
    held = resident_megabytes() - before
    pixels = sum(dl.dataset.tensors[0].numel() for dl in (dls.train, dls.valid)) / 1e6
    taken = seconds(lambda: DataLoaders.from_dd(fashion_mnist(sample=sample), BATCH_SIZE))
    print_table(
        ["Seconds to load", "MB held by the tables and loaders", "MB of pixels", "Ratio"],
        [(taken, held, pixels, held / pixels)],
    )


def measure_epochs(sample: bool, rounds: int) -> None:
    train, test = fashion_mnist_arrays(sample=sample)
    tables = datasets.DatasetDict(train=png_table(*train), test=png_table(*test))
    transformed = tables.with_transform(to_tensors)
    resident, decoded = (DataLoaders.from_dd(dd, BATCH_SIZE, num_workers=2) for dd in (tables, transformed))
    runs: dict[str, Callable[[], object]] = {
        TUTORIAL: lambda: plain_epoch(
            DataLoader(transformed["train"], BATCH_SIZE, shuffle=True, num_workers=2, collate_fn=collate_pairs),
            DataLoader(transformed["test"], 2 * BATCH_SIZE, num_workers=2, collate_fn=collate_pairs),
        ),
        "Resident": lambda: fit(resident),
        "Resident, with `DeviceCB(channels_last=True)`": lambda: fit(resident, DeviceCB("cpu", channels_last=True)),
        "Resident, a plain loop": lambda: plain_epoch(resident.train, resident.valid),
        "Resident, with decoding the PNG table": lambda: fit(DataLoaders.from_dd(tables, BATCH_SIZE)),
        "`from_dd` with the same transform and workers": lambda: fit(decoded),
        "The same, with decoding the PNG table": lambda: fit(
            DataLoaders.from_dd(transformed, BATCH_SIZE, num_workers=2)
        ),
    }
    times = race(runs, rounds)
    print_table(["One epoch", "Seconds", "Times faster"], [(name, t, times[TUTORIAL] / t) for name, t in times.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sample", action="store_true", help="use the shipped sample")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    measure_loading(args.sample)
    measure_epochs(args.sample, args.rounds)


if __name__ == "__main__":
    main()
