import csv
import io
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image

from miniai.baselines import folder, report, run
from miniai.baselines.config import load_config, shipped_configs
from miniai.baselines.models import speednet
from miniai.datasets import fashion_mnist_arrays
from tests.baselines.conftest import assert_same_run, result, signal_at, weights, write_photos
from tests.helpers import On

pytestmark = pytest.mark.slow

PLOTS = {"curves.png", "activations.png", "histograms.png", "dead.png"}


def contents(path):
    return {str(file): file.read_bytes() for file in Path(path).rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_takes_steps(miniai, name):
    few = "--epochs 1 --batch_size 4 --data.source sample --data.limit 8 --plots false --compile false"
    given = load_config(name).model_args
    cheap = ["--model_args.widths", [width // 8 for width in given["widths"]]] if "widths" in given else []
    offline = ["--model_args", "{}"] if "weights" in given else []
    miniai(f"train {name} {few}", *cheap, *offline)
    assert result(f"runs/{name}-1")["n_train"] == 8
    assert all(tensor.isfinite().all() for tensor in weights(f"runs/{name}-1").values())


def test_a_run_learns_and_its_result_is_what_plain_pytorch_scores(miniai):
    miniai("train quick --data.source sample --epochs 1 --model_args.widths [8,16] --seed 3 --device cpu --out run")
    saved = {"config.toml", "data.json", "metrics.csv", "model.pt", "checkpoint.pt", "result.json"}
    assert {Path(name).name for name in contents("run")} == saved | PLOTS | {"confusion.png", "mistakes.png"}
    (train, _), (images, labels) = fashion_mnist_arrays(sample=True)
    x = (torch.tensor(images)[:, None] - train.mean()) / train.std()
    model = speednet((1, 28, 28), 10, (8, 16), hidden=192).eval()
    model.load_state_dict(weights("run"))
    recorded = result("run")
    for key, scores in (("accuracy", model(x)), ("accuracy_flip", model(x) + model(x.flip(3)))):
        assert recorded[key] == pytest.approx((scores.argmax(1).numpy() == labels).mean(), abs=0.0021)
    assert recorded["accuracy"] > 0.4
    assert (recorded["n_test"], recorded["seed"], recorded["versions"]["torch"]) == (1000, 3, torch.__version__)
    assert 0 < recorded["setup_seconds"] + recorded["train_seconds"] < recorded["seconds"]


@pytest.mark.parametrize("options", ["", "--precision mixed --data.holdout 50"])
def test_eval_reproduces_the_recorded_accuracy(miniai, options):
    miniai(f"train tiny.toml --out run {options}")
    expected = [f"{result('run')[key]:.2%}" for key in ("accuracy", "accuracy_flip")]
    assert re.findall(r"[\d.]+%", miniai("eval run").out) == expected * 2


def test_an_earlier_run_is_never_overwritten(miniai):
    miniai("train tiny.toml")
    before = contents("runs/tiny-1")
    miniai("train tiny.toml --seed 1")
    assert "earlier run" in miniai("train tiny.toml --out runs/tiny-1", status=2).err
    assert "not empty" in miniai("train tiny.toml --out runs", status=2).err
    assert "already finished" in miniai("train --resume runs/tiny-1").out
    assert contents("runs/tiny-1") == before and result("runs/tiny-2")["seed"] == 1


def test_a_folder_in_use_is_refused(miniai):
    with folder.holding(Path("run")):
        assert "in use" in miniai("train tiny.toml --out run", status=2).err


@pytest.mark.parametrize(("number", "step"), [(signal.SIGINT, 3), (signal.SIGTERM, 8)])
def test_a_signal_stops_the_run_and_it_resumes_exactly(miniai, monkeypatch, number, step):
    miniai("train tiny.toml --out whole")
    handler = signal.getsignal(number)
    signal_at(monkeypatch, number, step)
    stopped = miniai("train tiny.toml --checkpoint_every 100 --out", "my run", status=128 + number)
    assert "miniai train --resume 'my run'" in stopped.out and signal.getsignal(number) is handler
    assert "not finished" in miniai("eval", "my run", status=2).err
    assert f"after {step} steps" in miniai("train --resume", "my run").out
    assert_same_run("whole", "my run")
    assert len(result("my run")["epoch_seconds"]) == 2


def test_a_run_that_dies_before_any_of_its_writes_ends_the_same(miniai, monkeypatch):
    """Every file gets its name by a rename, so the states before each rename are those that a kill can leave."""
    rename, states = Path.replace, []

    def keep_state(self, target):
        states.append(shutil.copytree("whole", f"killed-{len(states)}"))
        return rename(self, target)

    command = "train tiny.toml --checkpoint_every 100 --out"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", keep_state)
        miniai(command, "whole")
    assert len(states) >= 7
    for state in states:
        miniai("train --resume" if Path(state, "config.toml").exists() else command, state)
        assert_same_run("whole", state)
        assert set(map(os.path.basename, contents(state))) == set(map(os.path.basename, contents("whole")))


def test_a_killed_process_resumes_exactly(miniai):
    command = "train tiny.toml --epochs 8 --out"
    with subprocess.Popen(
        [sys.executable, "-m", "miniai", *command.split(), "run"], stdout=subprocess.DEVNULL
    ) as child:
        while child.poll() is None and not Path("run/metrics.csv").exists():
            time.sleep(0.005)
        child.kill()
    assert "Resuming" in miniai("train --resume run").out
    miniai(command, "whole")
    assert_same_run("whole", "run")


def test_own_images_and_model_resume_from_another_directory(miniai, monkeypatch, tmp_path):
    write_photos("my photos", ("=1+1", "green, $dark$"))
    Path("own_net.py").write_text(
        "from torch import nn\n"
        "def net(num_classes, width):\n"
        "    body = nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()\n"
        "    return nn.Sequential(*body, nn.Linear(width, num_classes))\n"
    )
    command = "train tiny.toml --model own_net.net --model_args.width 4 --epochs 6 --adamw_lr 0.1 --augment.mix none"
    miniai(command, "--data.source", "my photos", "--out", "whole")
    signal_at(monkeypatch, signal.SIGINT, 2)
    miniai(command, "--data.source", "my photos", "--out", "run", status=130)
    del sys.modules["own_net"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    added = Path(shutil.copy("../my photos/=1+1/1.png", "../my photos/=1+1/new.png"))
    assert "has changed" in miniai("train --resume ../run", status=2).err
    added.unlink()
    miniai("train --resume ../run")
    assert_same_run("../whole", "../run")

    assert "other data" not in miniai("eval ../run").out
    Image.new("RGB", (200, 90), (220, 40, 40)).save("red.jpg")
    table = list(csv.reader(io.StringIO(miniai("predict ../run red.jpg", "../my photos/green, $dark$/0.JPG").out)))
    assert [row[1] for row in table] == ["class", "'=1+1", "green, $dark$"]
    assert "tiny.toml" in miniai("predict ../run ../tiny.toml", status=2).err
    assert "classes" in miniai("eval ../run --data.source sample", status=2).err
    del sys.modules["own_net"]


def test_resnet18_fine_tunes_on_a_folder_from_saved_weights(miniai):
    import torchvision

    pretrained = torchvision.models.resnet18().state_dict()
    torch.save(pretrained, "pretrained.pt")
    write_photos("photos")
    local = "--weights pretrained.pt"
    miniai(f"train finetune --data.source photos {local} --epochs 1 --batch_size 12 --plots false --out run")
    tuned = weights("run")
    assert tuned["fc.weight"].shape == (3, 512)
    assert 0 < (tuned["conv1.weight"] - pretrained["conv1.weight"]).abs().max() < 0.002


def test_predict_takes_folders_and_keeps_its_table_clean(miniai):
    write_photos("photos", n=3)
    miniai("train tiny.toml --data.source photos --epochs 1 --out run")
    files = sorted(str(path) for path in Path("photos").glob("*/*") if path.suffix != ".txt")
    by_folder = miniai("predict run photos")
    assert by_folder.out == miniai("predict run", *files).out and len(by_folder.out.splitlines()) == 10
    assert ".txt files (3)" in by_folder.err
    Path("empty").mkdir()
    assert "no images in empty" in miniai("predict run empty", status=2).err
    assert "gone.png: No such file" in miniai("predict run gone.png", status=2).err


def test_compare_shows_just_the_keys_that_differ(miniai):
    miniai("train tiny.toml --epochs 1 --out a")
    miniai("train tiny.toml --epochs 1 --lr 0.02 --augment.flip false --model_args.depth 0 --data.size 20 --out b")
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-6]] for line in miniai("compare a b").out.splitlines()[:4]
    )
    assert dict(zip(header, zip(*rows))) == {
        "run": ("a", "b"),
        "seeds": ("1", "1"),
        "epochs": ("1", "1"),
        "lr": ("0.05", "0.02"),
        "augment.flip": ("true", "false"),
        "data.size": ("", "20"),
        "model_args.depth": ("", "0"),
    }


def test_seeds_give_a_mean_and_deviation_and_resume(miniai, monkeypatch):
    miniai("train tiny.toml --seed 6 --out alone")
    signal_at(monkeypatch, signal.SIGTERM, 3)
    miniai("train tiny.toml --seed 5 --seeds 3 --out run", status=143)
    assert "mean of 3 seeds" in miniai("train --resume run").out
    assert_same_run("alone", "run/seed-6")
    scores = [result(f"run/seed-{seed}")["accuracy"] for seed in (5, 6, 7)]
    assert (result("run")["accuracy"], result("run")["accuracy_std"]) == (
        statistics.mean(scores),
        statistics.stdev(scores),
    )
    assert len(miniai("eval run").out.splitlines()) == 3

    Path("alone").rename(r"$\alone$")
    table = miniai(r"compare run $\alone$ --plot both.png").out.splitlines()
    assert f"{statistics.mean(scores):.2%} +- {100 * statistics.stdev(scores):.2f}" in table[2]
    assert f"{scores[1]:.2%}" in table[3] and Path("both.png").stat().st_size


def test_a_diverged_run_is_diagnosed_and_fails(miniai):
    out = miniai("train collapse --data.source sample --batch_size 64 --lr 1e6 --out run", status=1).out
    assert "Diagnosis" in out and "rate" in out.partition("Diagnosis")[2]
    assert (result("run")["status"], result("run")["accuracy"]) == ("diverged", None)
    assert {path.name for path in Path("run").glob("*.png")} == PLOTS
    miniai("train --resume run", status=1)
    assert "diverged" in miniai("eval run", status=2).err
    assert "diverged" in miniai("compare run").out


def test_a_failed_run_is_diagnosed_with_no_statistics_too(miniai):
    options = "--data.source sample --batch_size 64 --lr 1e6 --stats false --plots false"
    out = miniai(f"train collapse {options} --out run", status=1).out
    assert "Rate too high" in out and "learn.diagnose" not in out
    (finding,) = result("run")["diagnosis"]
    assert finding["kind"] == "rate too high" and "with the remedy" in finding["trial"]
    assert "overfitting" in result("run")["unchecked"]


def test_a_collapse_is_diagnosed_and_lsuv_repairs_it(miniai):
    options = "--data.source sample --batch_size 256 --epochs 3 --plots false"
    assert "Diagnosis" in miniai(f"train collapse {options} --out collapse").out
    miniai(f"train lsuv {options} --out lsuv")
    assert result("collapse")["accuracy"] < 0.2 and result("lsuv")["accuracy"] > 0.6


def test_torchrun_makes_one_run(miniai):
    torchrun = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = f"-m {torchrun} --local-addr 127.0.0.1 -m miniai train tiny.toml --seeds 2"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert os.listdir("runs") == ["tiny-1"] and done.stdout.count("mean of 2 seeds") == 1
    assert result("runs/tiny-1")["hardware"]["processes"] == 2
    assert miniai("eval runs/tiny-1/seed-1").out.count(f"{result('runs/tiny-1/seed-1')['accuracy']:.2%}") >= 2


@pytest.mark.parametrize(
    ("options", "key"),
    [
        ("--augment.shift 28", "augment.shift"),
        ("--batch_size 1 --model resnet", "batch_size"),
        ("--data.size 3", "data.size"),
        ("--model os", "model"),
        ("--seed 4294967295 --seeds 2", "seeds"),
    ],
)
def test_settings_that_cannot_train_are_refused_before_a_folder_is_made(miniai, options, key):
    assert f"`{key}`" in miniai(f"train tiny.toml {options} --out run", status=2).err
    assert not Path("run").exists()


@pytest.mark.parametrize(("momentum", "ends"), [(0, (0, 0)), (0.6, (0.4, 0.8)), (0.9, (0.85, 0.95))])
def test_one_cycle_swings_around_the_configs_momentum(miniai, monkeypatch, momentum, ends):
    usual, seen = run.training_callbacks, []
    watch = On(after_backward=lambda learn: seen.append(learn.opt.param_groups[0]["momentum"]))
    monkeypatch.setattr(run, "training_callbacks", lambda config: [*usual(config), watch])
    miniai(f"train tiny.toml --optimizer sgd --schedule one_cycle --epochs 5 --momentum {momentum}")
    assert (min(seen), max(seen)) == pytest.approx(ends)


def test_a_cut_graph_is_diagnosed_and_a_deep_model_gets_few_panels(miniai, monkeypatch):
    Path("cut_net.py").write_text(
        "from torch import nn\n"
        "class Cut(nn.Module):\n"
        "    def forward(self, x): return x.detach()\n"
        "def net():\n"
        "    norms = [nn.LayerNorm(32) for _ in range(10)]\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), Cut(), *norms, nn.Linear(32, 10))\n"
    )
    drawn = []
    monkeypatch.setattr(report, "histograms", lambda layers, size: drawn.extend(layer.name for layer in layers))
    miniai("train tiny.toml --model cut_net.net --optimizer adamw --lr 0.003 --plots true --out run")
    del sys.modules["cut_net"]
    assert "no gradient" in [finding["kind"] for finding in result("run")["diagnosis"]]
    assert len(set(drawn)) == report.MAX_PANELS and (drawn[0], drawn[-1]) == ("0 (Flatten)", "Sequential")
