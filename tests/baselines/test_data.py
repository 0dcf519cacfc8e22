import subprocess
import sys
from pathlib import Path

import pytest
import torch

from miniai.baselines.config import DataConfig, load_config, shipped_configs
from miniai.baselines.data import load_data
from miniai.datasets import DataUnavailableError, fashion_mnist_arrays, sources
from tests.baselines.conftest import result, write_photos


def rows(split):
    return {(image.numpy().tobytes(), int(label)) for image, label in zip(*split)}


def test_a_holdout_divides_the_training_images_the_same_way_for_every_seed():
    whole, held = load_data(DataConfig("sample")), load_data(DataConfig("sample", holdout=1000))
    assert (len(held.train[1]), len(held.test[1])) == (4000, 1000)
    assert rows(held.train) | rows(held.test) == rows(whole.train)
    assert not rows(held.train) & rows(held.test)
    torch.manual_seed(1)
    assert load_data(DataConfig("sample", holdout=1000)).about == held.about


def test_the_normalisation_is_that_of_each_channel_of_the_training_images():
    write_photos("photos", ("red", "green"))
    loaded = load_data(DataConfig("photos", size=16))
    std, mean = torch.std_mean(loaded.train[0] / 255, (0, 2, 3), correction=0)
    assert loaded.about.mean == pytest.approx(mean.tolist(), abs=1e-4)
    assert loaded.about.std == pytest.approx(std.tolist(), abs=1e-4)
    assert (loaded.about.shape, loaded.about.classes) == ([3, 16, 16], ["green", "red"])


def test_a_source_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    write_photos("home/my photos")
    assert load_data(DataConfig("~/my photos")).config.source == str(Path("home/my photos").resolve())


def test_only_quick_falls_back_to_the_sample_and_it_says_so(miniai, monkeypatch):
    def offline(sample):
        if not sample:
            raise DataUnavailableError("not reachable")
        return fashion_mnist_arrays(sample=True)

    monkeypatch.setattr(sources, "fashion_mnist_arrays", offline)
    assert [name for name in shipped_configs() if load_config(name).data.fall_back_to_sample] == ["quick"]
    assert "not reachable" in miniai("train lsuv", status=2).err
    assert "SAMPLE" in miniai("train quick --data.limit 8 --plots false --out run").out
    assert result("run")["sample"] and load_config("run/config.toml").data.source == "sample"
    assert "no folder" in miniai("train quick --data.source ./missing", status=2).err


def test_a_run_on_a_folder_does_not_import_datasets():
    write_photos("photos")
    command = ["train", "tiny.toml", "--data.source", "photos"]
    code = f"import sys; from miniai.baselines.cli import main; sys.exit(main({command}) or 'datasets' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.DEVNULL)
