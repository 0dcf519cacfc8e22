import gzip
import struct

import numpy as np
import pytest

from miniai.datasets import idx_arrays, read_idx
from tests.datasets.tables import noise

IMAGES, LABELS = noise(6, 4, 5), np.arange(6, dtype=np.uint8)


def idx_bytes(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def write_set(folder, name="{split}-{kind}-idx{n}-ubyte", test="t10k", pack=bytes, labels=LABELS):
    for split in "train", test:
        for kind, array in ("images", IMAGES), ("labels", labels):
            path = folder / name.format(split=split, kind=kind, n=array.ndim)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(pack(idx_bytes(array)))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"name": "{split}-{kind}-idx{n}-ubyte.gz", "pack": gzip.compress},
        {"name": "{split}-{kind}-idx{n}-ubyte.gz"},
        {"name": "{split}-{kind}.idx{n}-ubyte"},
        {"name": "{split}-{kind}-idx{n}-ubyte/{split}-{kind}.idx{n}-ubyte"},
        {"name": "KMNIST/raw/{split}-{kind}-idx{n}-ubyte"},
        {"name": "kmnist-{split}-{kind}-idx{n}-ubyte", "test": "test"},
    ],
)
def test_folders_as_people_have_them(tmp_path, monkeypatch, layout):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_set(tmp_path / "my [data]", **layout)
    (tmp_path / "my [data]" / "._train-images-idx3-ubyte").write_text("from a Mac")
    np.testing.assert_equal(idx_arrays("~/my [data]"), ((IMAGES, LABELS), (IMAGES, LABELS)))


def test_emnist_has_several_sets_of_transposed_images(tmp_path):
    for name in "digits", "letters":
        write_set(tmp_path, f"emnist-{name}-{{split}}-{{kind}}-idx{{n}}-ubyte", "test")
    with pytest.raises(ValueError, match=r"emnist-digits, .*emnist-letters"):
        idx_arrays(tmp_path)
    np.testing.assert_array_equal(idx_arrays(tmp_path / "emnist-digits")[0][0], IMAGES.swapaxes(1, 2))


def test_wider_types_are_big_endian(tmp_path):
    (tmp_path / "f").write_bytes(b"\0\0\x0b\x01\0\0\0\x02\x01\x02\xff\xff")
    assert read_idx(tmp_path / "f").tolist() == [258, -1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (idx_bytes(IMAGES)[:-1], "truncated, with 119 of the 120"),
        (idx_bytes(IMAGES)[:9], "truncated within"),
        (gzip.compress(idx_bytes(IMAGES), mtime=0)[:-12], "ended before"),
        (gzip.compress(idx_bytes(IMAGES), mtime=0)[:-8] + bytes(8), "CRC"),
        (idx_bytes(IMAGES) + b"x", "more than"),
        (b"", "not an IDX"),
        (b"<html>Not found</html>", "not an IDX"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "limit of 4 GiB"),
        (b"\0\0\x08\xff", "255 dimensions"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    (tmp_path / "broken").write_bytes(content)
    with pytest.raises(ValueError, match=f"broken.*{cause}"):
        read_idx(tmp_path / "broken")


def test_counts_that_differ_and_a_missing_file(tmp_path):
    write_set(tmp_path, labels=LABELS[:5])
    with pytest.raises(ValueError, match=r"train-images-idx3-ubyte holds 6 .*train-labels-idx1-ubyte holds 5"):
        idx_arrays(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte").unlink()
    with pytest.raises(FileNotFoundError, match="test labels"):
        idx_arrays(tmp_path)
