"""Every feature through each interface, as a multiple of the time that the plain PyTorch way takes. Lower is better."""

from __future__ import annotations

import argparse
import contextlib
import io
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch.nn.functional as F
from PIL import Image

import miniai
from benchmarks.features import FEATURES, WORKLOADS
from benchmarks.harness import print_table, race, small_cnn

ROOT = Path(__file__).parents[1]

PLAIN_SCRIPT = """
import sys, numpy as np, torch, torch.nn.functional as F
from benchmarks.harness import small_cnn
def read(name, offset):
    return torch.from_numpy(np.fromfile(f"{sys.argv[1]}/{name}-ubyte", np.uint8, offset=offset))
(x, y), (test_x, test_y) = [
    (read(f"{split}-images-idx3", 16).view(-1, 1, 28, 28), read(f"{split}-labels-idx1", 8).long())
    for split in ("train", "t10k")
]
model = small_cnn()
opt = torch.optim.AdamW(model.parameters(), 0.003)
for rows in torch.randperm(len(y)).split(256):
    F.cross_entropy(model((x[rows] / 255 - 0.286) / 0.353), y[rows]).backward()
    opt.step()
    opt.zero_grad()
with torch.no_grad():
    guesses = torch.cat([model((part / 255 - 0.286) / 0.353).argmax(1) for part in test_x.split(512)])
print((guesses == test_y).float().mean())
torch.save(model.state_dict(), f"{sys.argv[1]}/model.pt")
"""

PLAIN_PREDICTIONS = """
import sys, pathlib, numpy as np, torch
from PIL import Image
from miniai.baselines.models import small_cnn
model = small_cnn((1, 28, 28), 10).eval()
model.load_state_dict(torch.load(f"{sys.argv[1]}/model.pt"))
paths = sorted(pathlib.Path(sys.argv[2]).iterdir())
images = torch.tensor(np.stack([np.array(Image.open(path).convert("L").resize((28, 28))) for path in paths]))[:, None]
with torch.no_grad():
    best = torch.cat([model((part / 255 - 0.286) / 0.353) for part in images.split(256)]).softmax(1).max(1)
for row in zip(paths, best.indices.tolist(), best.values.tolist()):
    print(*row, sep=",")
"""


def feature_rows(workloads: list[str], only: list[str]) -> Iterator[list[object]]:
    for name in workloads:
        WORKLOADS[name].load()
    WORKLOADS["small"].load()
    for feature, (ours, plain) in FEATURES.items():
        if only and not any(word in feature for word in only):
            continue
        ratios = []
        with contextlib.redirect_stdout(io.StringIO()):
            ours(WORKLOADS["small"]), plain(WORKLOADS["small"])  # first uses
            for name in workloads:
                runs = {"ours": partial(ours, WORKLOADS[name]), "plain": partial(plain, WORKLOADS[name])}
                times = race(runs, rounds={"small": 7, "200 layers": 1}.get(name, 3), warm_up=0)
                ratios.append(times["ours"] / times["plain"])
        yield [feature, *ratios]


def in_kernel() -> None:
    """The notebook's part. It runs in a Jupyter kernel, so that bars, tables and plots are really sent."""
    dls = miniai.DataLoaders.from_tensors(*miniai.fashion_mnist_arrays(), 256)

    def fit(plot: bool) -> None:
        cbs = [miniai.MetricsCB(miniai.accuracy), miniai.ProgressCB(plot=plot)]
        miniai.Learner(small_cnn(), dls, F.cross_entropy, cbs=cbs).fit(4)

    print_table(["In a notebook", *WORKLOADS], feature_rows(list(WORKLOADS), ["bars", "validate", "infer"]))
    times = race({"without": partial(fit, False), "with": partial(fit, True)}, rounds=5)
    ratio = times["with"] / times["without"]
    print(f"\nA live plot makes a fit of {times['without']:.1f} s take {ratio:.3f} times as long.")


def notebook() -> None:
    import nbclient
    import nbformat

    cell = nbformat.v4.new_code_cell("from benchmarks.interfaces import in_kernel; in_kernel()")
    book = nbclient.execute(nbformat.v4.new_notebook(cells=[cell]), cwd=str(ROOT))
    print("".join(output.text for output in book.cells[0].outputs if output.get("name") == "stdout"))


def command(*arguments: object) -> Callable[[], object]:
    return partial(subprocess.run, [sys.executable, *map(str, arguments)], cwd=ROOT, check=True, capture_output=True)


def command_row(name: str, sample: bool, repeats: int) -> list[object]:
    """One epoch of the small CNN as a whole command, imports included."""
    with tempfile.TemporaryDirectory() as folder:
        for split, (images, labels) in zip(("train", "t10k"), miniai.fashion_mnist_arrays(sample=sample)):
            for part, array in [("images-idx3", images.repeat(repeats, 0)), ("labels-idx1", labels.repeat(repeats, 0))]:
                header = struct.pack(f">2x2B{array.ndim}I", 8, array.ndim, *array.shape)
                Path(folder, f"{split}-{part}-ubyte").write_bytes(header + array.astype("u1").tobytes())
        config = Path(folder, "small.toml")
        config.write_text(f"model = 'small_cnn'\nepochs = 1\nbatch_size = 256\n[data]\nsource = '{folder}'\n")

        def train(*options: str) -> None:
            command("-m", "miniai", "train", config, "--out", tempfile.mkdtemp(dir=folder), *options)()

        bare = partial(train, "--plots", "false", "--stats", "false", "--diagnose", "false")
        times = race({"plain": command("-c", PLAIN_SCRIPT, folder), "bare": bare, "all": train}, rounds=2, warm_up=0)
    return [name, times["bare"] / times["plain"], times["all"] / times["plain"]]


def predict_row(n_images: int, side: int) -> list[object]:
    """The classes of a folder of JPEGs as a whole command, imports included."""
    with tempfile.TemporaryDirectory() as folder:
        run, photos = Path(folder, "run"), Path(folder, "photos")
        command("-m", "miniai", "train", "lsuv", "--data.source", "sample", "--epochs", 1, "--out", run)()
        photos.mkdir()
        for i, pixels in enumerate(miniai.fashion_mnist_arrays()[0][0][:n_images]):
            Image.fromarray(pixels).resize((side, side)).convert("RGB").save(photos / f"{i}.jpg")
        plain, ours = command("-c", PLAIN_PREDICTIONS, run, photos), command("-m", "miniai", "predict", run, photos)
        times = race({"plain": plain, "ours": ours}, rounds=2, warm_up=0)
    return [f"{n_images:,} of {side} px", times["ours"] / times["plain"]]


def command_line() -> None:
    print_table(["`miniai predict`", "Ratio"], (predict_row(*size) for size in [(10, 28), (10_000, 28), (200, 1500)]))
    sizes = [("6,000 images", True, 1), ("280,000", False, 4)]
    print_table(
        ["`miniai train`", "No plots, statistics or diagnosis", "With them"], (command_row(*size) for size in sizes)
    )
    print(f"\n`miniai --help` takes {race({'help': command('-m', 'miniai', '--help')})['help']:.2f} s.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interfaces", nargs="+", default=["library", "notebook", "command"])
    parser.add_argument("--features", nargs="+", default=[], help="words from the names of the library's features")
    options = parser.parse_args()
    if "library" in options.interfaces:
        print_table(["Library", *WORKLOADS], feature_rows(list(WORKLOADS), options.features))
    if "notebook" in options.interfaces:
        notebook()
    if "command" in options.interfaces:
        command_line()


if __name__ == "__main__":
    main()
