"""What the loop itself costs on the CPU: against a plain loop, at import, and in memory."""

from __future__ import annotations

import contextlib
import io
import statistics
import subprocess
import sys
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from torch import optim
from torcheval.metrics import MulticlassAccuracy

from benchmarks.data import plain_epoch, resident_megabytes
from benchmarks.harness import print_table, race, small_cnn
from miniai import (
    EMACB,
    ActivationStats,
    CheckpointCB,
    DataLoaders,
    DeviceCB,
    Learner,
    MetricsCB,
    OneCycleCB,
    ProgressCB,
    fashion_mnist_arrays,
)


class Terminal(io.StringIO):
    """Takes the output, and has the bars drawn."""

    def isatty(self) -> bool:
        return True


def fit(dls: DataLoaders) -> None:
    cbs = [DeviceCB("cpu"), MetricsCB(accuracy=MulticlassAccuracy()), ProgressCB()]
    with contextlib.redirect_stdout(Terminal()):
        Learner(small_cnn(), dls, F.cross_entropy, 0.05, cbs).fit()


def overhead(batch_size: int) -> float:
    """A fit with metrics and bars, over a plain loop that has neither."""
    train, test = fashion_mnist_arrays()
    dls = DataLoaders.from_tensors([t[:18000] for t in train], [t[:3000] for t in test], batch_size)
    times = race({"plain": partial(plain_epoch, dls.train, dls.valid), "fit": partial(fit, dls)}, rounds=15)
    return times["fit"] / times["plain"]


def import_seconds() -> float:
    code = "import time, torch; t = time.perf_counter(); from miniai import *; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def growth_over_fits() -> float:
    """Megabytes gained from the 20th to the 120th fit in one process, each with a new learner and callbacks."""
    dls = DataLoaders.from_tensors(*([t[:512] for t in split] for split in fashion_mnist_arrays(sample=True)), 128)
    held = {}
    for n in range(1, 121):
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            cbs = [MetricsCB(MulticlassAccuracy()), ProgressCB(), OneCycleCB(), EMACB(), ActivationStats()]
            Learner(small_cnn(), dls, F.cross_entropy, 0.01, [*cbs, CheckpointCB(folder)], optim.AdamW).fit()
        if n in (20, 120):
            held[n] = resident_megabytes()
    return held[120] - held[20]


def main() -> None:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    measures = {
        "Learner with metrics and bars / plain loop, batch 1024": partial(overhead, 1024),
        "The same, batch 64": partial(overhead, 64),
        "Seconds that `from miniai import *` adds to `import torch`": import_seconds,
        "MB gained over 100 fits": growth_over_fits,
    }
    print_table(["measure", "value"], ((name, measure()) for name, measure in measures.items()))


if __name__ == "__main__":
    main()
