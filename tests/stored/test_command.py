"""The command's run folders of format 1 still open. Their configs name the images by a relative path."""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from miniai.baselines.cli import main
from tests.stored.test_library import EXPECTED, STORED


def scaled(path):
    return np.array(ImageOps.fit(Image.open(path).convert("RGB"), (8, 8), Image.Resampling.BILINEAR))


# The runs were made under Pillow 13. Some earlier versions scale a few of the pixels to the next level.
PIXELS = np.stack([scaled(path) for path in sorted(STORED.glob("photos/*/*"))])
SCALES_ALIKE = zlib.crc32(PIXELS.tobytes()) == 2194847511
ERROR = 2e-4 if SCALES_ALIKE else 5e-3


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def test_a_finished_run_scores_as_it_did(capsys):
    assert main(["eval", "finished"]) == 0
    out = capsys.readouterr().out
    assert "accuracy 83.33%, 83.33% with flip averaging, on 6 images" in out
    assert ("other data" not in out) == SCALES_ALIKE


def test_a_finished_run_predicts_as_it_did(capsys):
    expected = [line.split(",") for line in EXPECTED["predict"].splitlines()[1:]]
    assert main(["predict", "finished", *(path for path, _, _ in expected)]) == 0
    got = [line.split(",") for line in capsys.readouterr().out.splitlines()[1:]]
    assert [(name, float(p)) for _, name, p in got] == [(n, pytest.approx(float(p), abs=ERROR)) for _, n, p in expected]


def test_a_finished_run_is_exported_with_the_predictions_that_it_gave():
    assert main(["export", "finished"]) == 0
    about = {"about.json": ""}
    model, about = torch.export.load("finished/model.pt2", extra_files=about).module(), json.loads(about["about.json"])
    assert (about["image"]["size"], about["image"]["fit"]) == ([8, 8], "crop")
    for line in EXPECTED["predict"].splitlines()[1:]:
        path, name, probability = line.split(",")
        best = model(torch.tensor(scaled(path)).permute(2, 0, 1)[None] / 255)[0].softmax(0).max(0)
        assert (about["class_names"][best.indices], best.values) == (name, pytest.approx(float(probability), abs=ERROR))


def test_a_stopped_run_is_kept_and_pillow_is_named_where_its_images_scale_differently(capsys, monkeypatch):
    fit, before = ImageOps.fit, Path("stopped/checkpoint.pt").read_bytes()
    monkeypatch.setattr(ImageOps, "fit", lambda *args: fit(*args).point(lambda level: level | 1))
    assert main(["train", "--resume", "stopped"]) == 2
    assert "version of Pillow" in capsys.readouterr().err and Path("stopped/checkpoint.pt").read_bytes() == before


@pytest.mark.skipif(not SCALES_ALIKE, reason="this Pillow gives other pixels, so the run cannot go on exactly")
def test_a_stopped_run_ends_as_the_finished_one_did():
    assert main(["train", "--resume", "stopped"]) == 0
    runs = Path("stopped"), Path("finished")
    torch.testing.assert_close(*(torch.load(run / "model.pt") for run in runs), atol=1e-4, rtol=0)
    got, expected = (json.loads((run / "result.json").read_text()) for run in runs)
    assert all(got[key] == pytest.approx(expected[key], abs=1e-4) for key in ("accuracy", "loss", "n_test"))
    assert len((runs[0] / "metrics.csv").read_text().splitlines()) == 9
