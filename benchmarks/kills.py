"""Kill a run that saves on every step, again and again, and check that it ends like an unbroken one."""

from __future__ import annotations

import argparse
import multiprocessing
import random
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim

from benchmarks.harness import small_cnn
from miniai import (
    EMACB,
    CheckpointCB,
    CSVLoggerCB,
    DataLoaders,
    Learner,
    MetricsCB,
    OneCycleCB,
    accuracy,
    fashion_mnist_arrays,
    set_seed,
)


def train(folder: Path, epochs: int) -> None:
    """Train on the Fashion-MNIST sample, resuming whatever `folder` holds."""
    torch.set_num_threads(1)
    set_seed(0)
    dls = DataLoaders.from_tensors(*fashion_mnist_arrays(sample=True), batch_size=64, device="cpu")
    metrics = MetricsCB(accuracy)
    metrics._log = lambda row: None
    cbs = [metrics, OneCycleCB(), EMACB(), CSVLoggerCB(folder / "log.csv"), CheckpointCB(folder, every=1, resume=True)]
    Learner(nn.Sequential(nn.Dropout(0.1), small_cnn()), dls, F.cross_entropy, 0.01, cbs, optim.AdamW).fit(epochs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["miniai.learner", "torch._dynamo"])  # so that a restart is quick
    with tempfile.TemporaryDirectory() as root:
        broken, unbroken = Path(root, "broken"), Path(root, "unbroken")
        file, steps, mid_write = broken / "checkpoint.pt", [], 0
        for _ in range(options.kills):
            last_write = file.stat().st_mtime_ns if file.exists() else 0
            run = processes.Process(target=train, args=(broken, options.epochs))
            run.start()
            while run.is_alive() and not (file.exists() and file.stat().st_mtime_ns != last_write):
                time.sleep(0.005)
            time.sleep(random.uniform(0, 0.3))
            if not run.is_alive():
                sys.exit("The run ended before it could be killed: give more --epochs.")
            run.kill()
            run.join()
            mid_write += any(broken.glob(".*.partial"))
            steps.append(torch.load(file, weights_only=True)["run"]["n_steps"])
        for folder in (broken, unbroken):
            train(folder, options.epochs)
        weights = [torch.load(folder / "checkpoint.pt", weights_only=True)["model"] for folder in (broken, unbroken)]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        if (broken / "log.csv").read_bytes() != (unbroken / "log.csv").read_bytes():
            sys.exit("The logs differ.")
    print(f"{len(steps)} kills, at steps {steps[0]} to {steps[-1]}, {mid_write} in mid-write: same weights and log.")


if __name__ == "__main__":
    main()
