"""Small tables, and ways to compare what loaders give."""

import datasets
import numpy as np
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

from miniai.datasets import inplace

NAMES = ["a", "b", "c"]
FEATURES = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def table(pixels):
    columns = {"image": [Image.fromarray(image) for image in pixels], "label": [i % 3 for i in range(len(pixels))]}
    return datasets.Dataset.from_dict(columns, FEATURES)


def both(split):
    return datasets.DatasetDict(train=split, test=split)


def tables(*shape):
    shape = shape or (6, 5)
    return datasets.DatasetDict(train=table(noise(22, *shape)), test=table(noise(9, *shape, seed=1)))


def of(**columns):
    return both(datasets.Dataset.from_dict(columns))


@inplace
def to_tensors(batch):
    batch["image"] = [to_tensor(image) for image in batch["image"]]


def passes(dls, epochs=2):
    """Every batch of a seeded run, and the random number that follows it."""
    torch.manual_seed(3)
    return [list(dl) for _ in range(epochs) for dl in (dls.train, dls.valid)], torch.rand(1)


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
