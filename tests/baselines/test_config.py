import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from miniai.baselines.config import KEYS, MAX_CONFIG_BYTES, Config, DataConfig, load_config, to_toml

PLAIN = 'lr = 0.001\nweight_decay = 3.0\n\n[data]\nsource = "my photos"\n'


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        b"lr=1e-3 # peak\n\tweight_decay = 3\ndata.source = 'my photos'",
    ],
)
def test_a_config_reads_the_same_however_it_was_saved(saved):
    Path("a config.toml").write_bytes(saved)
    config = load_config("a config.toml")
    assert config == Config(lr=0.001, weight_decay=3.0, data=DataConfig(source="my photos"))
    assert type(config.weight_decay) is float


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"epoch = 3", "unknown key `epoch`. Did you mean `epochs`?"),
        (b"[data]\nepochs = 3", "unknown key `data.epochs`. Did you mean `epochs`?"),
        (b"[dat]\nsource = 'x'", "unknown key `dat`"),
        (b"data = 'photos'", "Did you mean `data.source`?"),
        (b"", "sets no key"),
        (b"epochs = 2.5", "`epochs`"),
        (b"epochs = true", "`epochs`"),
        (b"epochs = 0", "`epochs` must be from 1"),
        (b"lr = -1", "`lr` must be at least 0"),
        (b"lr = nan", "`lr`"),
        (b"optimizer = 'adam'", "adamw"),
        (b"[data]\nchannels = 2", "`data.channels`"),
        (b"[data]\nsize = 'big'", "int"),
        (b"model_args = 3", "`model_args`"),
        (b"model_args = {day = 2020-01-01}", "`model_args`"),
        (b"epochs = 1\nlr = 0,1", "line 2"),
        (rb'data.source = "C:\Users\me"', "single quotes"),
        ("epochs = 1".encode("utf-16"), "UTF-8"),
        pytest.param(b"#" * (MAX_CONFIG_BYTES + 1), "16,384 bytes", id="large"),
        pytest.param(b"a = " + b"[" * 5000, "not valid TOML", id="deep"),
        (b"model = 'no.such.model'\ndata.source = 'sample'", "`model`: cannot import"),
        (b"model_args.wide = 1\ndata.source = 'sample'", "`model_args` do not suit speednet"),
        (b"data.source = './missing'", "`data.source`"),
        (b"data = {source = 'sample', holdout = 5000}", "`data.holdout`"),
    ],
)
def test_a_bad_config_gives_one_line_with_the_file_and_cause(miniai, content, cause):
    Path("bad.toml").write_bytes(content)
    [line] = miniai("train bad.toml", status=2).err.splitlines()
    assert "bad.toml" in line and cause in line
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("fit", "not a command"),
        ("train", "Which config"),
        ("train quik", "quick"),
        ("train quick --epoch 3", "Did you mean `epochs`?"),
        ("train quick --epochs many", "epochs"),
        ("train quick --seeds 0", "`seeds` must be"),
        ("train --resume run --epochs 3", "nothing else"),
        ("train --resume nowhere", "not a run"),
        ("eval nowhere", "not a run"),
        ("compare run --plot result.json", ".png"),
        ("predict run", "images"),
    ],
)
def test_a_bad_command_gives_one_line(miniai, line, cause):
    [message] = miniai(line, status=2).err.splitlines()
    assert cause in message


def test_overrides_reach_the_resolved_config(miniai):
    miniai("train tiny.toml --out run --epochs=1 --batch-size 32 --lr 1e-2 --data.limit 32 --model_args.depth 0")
    config = load_config("run/config.toml")
    assert (config.epochs, config.batch_size, config.lr, config.optimizer) == (1, 32, 0.01, "muon")
    assert config.data == DataConfig(source="sample", limit=32)
    assert config.model_args == {"widths": [4, 8], "depth": 0}


def test_another_model_does_not_inherit_the_arguments():
    assert load_config("tiny.toml", {"model": "small_cnn"}).model_args == {}


def test_any_text_survives_the_resolved_config():
    rng = random.Random(0)
    for _ in range(20):
        text = "".join(rng.choices("a1 \"'\\\n\t\x7f#=[é😀", k=rng.randrange(8)))
        config = replace(
            load_config("quick"), data=DataConfig(source=text), model_args={f"k{text}": [text, {"a": 1e-9}]}
        )
        Path("copy.toml").write_bytes(to_toml(config).encode())
        assert load_config("copy.toml") == config


def test_help_and_config_errors_need_no_torch():
    program = """
import sys
from miniai.baselines.cli import main
assert (main(["--help"]), main(["train", "quick", "--epochs", "0"])) == (0, 2)
try:
    main(["train", "--help"])
finally:
    assert "torch" not in sys.modules and "numpy" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert all(f"--{key}" in done.stdout for key in KEYS)


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "baselines.md").read_text(encoding="utf-8")
    assert [key for key in KEYS if f"`{key}`" not in manual] == []
