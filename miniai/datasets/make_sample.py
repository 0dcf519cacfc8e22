"""Rebuild the shipped sample from the full Fashion-MNIST: `python -m miniai.datasets.make_sample`."""

from pathlib import Path

import numpy as np

from miniai.datasets.fashion import SAMPLE_FOLDER, fashion_mnist_arrays
from miniai.datasets.idx import write_idx

PER_CLASS = {"train": 500, "t10k": 100}


def make_sample(folder: Path) -> None:
    """Write the first images of each class, in their original order, as IDX files in `folder`."""
    for (prefix, count), (images, labels) in zip(PER_CLASS.items(), fashion_mnist_arrays()):
        rows = np.sort(np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)]))
        write_idx(folder / f"{prefix}-images-idx3-ubyte.gz", images[rows])
        write_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", labels[rows])


if __name__ == "__main__":
    make_sample(SAMPLE_FOLDER)
