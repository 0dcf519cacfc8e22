import datasets
import numpy as np
import pytest
import torch
from PIL import Image

from miniai.datasets import FASHION_CLASSES, DataLoaders, fashion_mnist_arrays, load_image, load_images
from tests.datasets.tables import NAMES, assert_same, noise, of, tables
from tests.datasets.test_idx import IMAGES, write_set


def save(path, image=None, **kw):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (6, 4))).save(path, **kw)
    return path


def fill(folder, *names):
    for name in names:
        save(folder / name)
    return folder


def summary(dd):
    """The class names, and the labels of each split."""
    return dd["train"].features["label"].names, dd["train"]["label"][:], dd["test"]["label"][:]


def test_a_messy_folder_gives_what_load_image_gives(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    root = fill(tmp_path / "my pets", "Train/cat/1.png", "Train/dog/deep/1.png", "Train/.ipynb_checkpoints/1.png")
    colour = Image.fromarray(noise(90, 70, 3))
    kinds = {"a.JPG": "RGB", "b.png": "RGBA", "c.gif": "P", "d.jpeg": "CMYK", "e.bmp": "1", "f.tiff": "LA"}
    paths = [save(root / "val" / "dog" / name, colour.convert(mode)) for name, mode in kinds.items()]
    for stray in "notes.txt", "Train/cat/Thumbs.db", "Train/cat/._1.png", "val/dog/.DS_Store":
        (root / stray).write_text("no image")
    dd = load_images("~/my pets", size=(8, 12))
    assert summary(dd) == (["cat", "dog"], [0, 1], [1] * 6)
    x, _ = next(iter(DataLoaders.from_dd(dd, 8).valid))
    assert x.shape == (6, 3, 8, 12)
    assert_same(x, torch.stack([load_image(path, (8, 12), 3) for path in paths]) / 255)


def test_sixteen_bits_are_scaled_and_transparency_is_white(tmp_path):
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert load_image(save(tmp_path / "deep.png", deep)).tolist() == [[[0, 100, 255]]]
    clear = Image.fromarray(np.array([[[9, 8, 7, 255], [9, 8, 7, 0]]], np.uint8))
    assert load_image(save(tmp_path / "clear.png", clear)).tolist() == [[[9, 255]], [[8, 255]], [[7, 255]]]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_photos_are_turned_upright(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    lying = np.repeat(np.array([[0] * 8 + [255] * 8], np.uint8), 8, 0)
    for name in "a/1", "a/2", "b/1":
        save(tmp_path / f"{name}.{suffix}", Image.fromarray(lying), exif=exif)
    np.testing.assert_allclose(load_images(tmp_path)["test"][0]["image"], np.rot90(lying, -1), atol=2)


def test_an_image_is_cropped_at_the_centre_not_squashed(tmp_path):
    wide = Image.fromarray(np.tile(np.arange(6, dtype=np.uint8), (2, 1)))
    assert load_image(save(tmp_path / "wide.png", wide), 2).tolist() == [[[2, 3], [2, 3]]]


def test_mixed_sizes_get_the_median_within_a_bound(tmp_path):
    for name, size in ("a/1.png", (10, 10)), ("a/2.png", (896, 448)), ("b/1.png", (900, 500)):
        save(tmp_path / name, Image.new("L", size))
    image = load_images(tmp_path)["train"][0]["image"]
    assert (image.size, image.mode) == ((224, 112), "L")


def test_a_fixed_fifth_of_each_class_is_held_out(tmp_path):
    for i in range(31):
        save(tmp_path / ("a" if i < 20 else "b" if i < 30 else "c") / f"{i}.png", Image.new("L", (1, 1), i))

    def values(seed):
        np.random.seed(seed)
        return [[image.getpixel((0, 0)) for image in split["image"]] for split in load_images(tmp_path).values()]

    assert summary(load_images(tmp_path))[2] == [0, 0, 0, 0, 1, 1]
    train, test = values(1)
    assert [train, test] == values(2)
    assert sorted(train + test) == list(range(31))


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["car/1.png", "car/2.png", "train/1.png"], ["car", "train"]),
        (["pets/a/1.png", "pets/a/2.png", "pets/b/1.png", "__MACOSX/a/1.png"], ["a", "b"]),
        (["train/a/1.png", "train/a/2.png", "train/b/1.png", "test/1.png"], ["a", "b"]),
        (["train/a/1.png", "train/b/1.png", "valid/a/1.png", "test/b/1.png"], ["a", "b"]),
    ],
)
def test_folder_layouts(tmp_path, files, names):
    assert summary(load_images(fill(tmp_path, *files))) == (names, [0, 1], [0])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["1.png", "2.png"], "subfolder of images for each"),
        (["train/1.png", "train/2.png", "test/1.png"], "subfolder of images for each"),
        (["train/a/1.png", "train/b/1.png", "val/c/1.png"], r"\['c'\]"),
        (["a/1.png", "b/1.png"], "held out"),
    ],
)
def test_bad_folders(tmp_path, files, message):
    with pytest.raises(ValueError, match=message):
        load_images(fill(tmp_path, *files))


def test_a_damaged_image_is_named(tmp_path):
    path = save(fill(tmp_path, "a/1.png", "a/2.png") / "b" / "cut.png", Image.fromarray(noise(30, 30)))
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(ValueError, match=r"cut\.png"):
        load_images(tmp_path)


def test_images_that_cannot_be_read_are_not_dropped_silently(tmp_path):
    (fill(tmp_path, "a/1.png", "a/2.png", "b/1.png") / "b" / "2.HEIC").touch()
    with pytest.warns(UserWarning, match="1 HEIC"):
        load_images(tmp_path)


def test_bad_options_and_the_memory_limit(tmp_path):
    for options, message in ({"size": 0}, "size"), ({"channels": 2}, "channels"), ({"size": 5000}, "16 GiB"):
        with pytest.raises(ValueError, match=message):
            load_images("sample", **options)
    with pytest.raises(FileNotFoundError, match="no folder"):
        load_images(str(tmp_path / "absent"))


def test_idx_sources(tmp_path):
    dd = load_images("sample")
    np.testing.assert_array_equal(dd["test"][5]["image"], fashion_mnist_arrays(sample=True)[1][0][5])
    assert summary(dd)[0] == list(FASHION_CLASSES)
    write_set(tmp_path)
    dd = load_images(tmp_path, channels=3)
    assert summary(dd)[0] == list("012345")
    np.testing.assert_array_equal(dd["train"][1]["image"], IMAGES[1, :, :, None].repeat(3, 2))


def test_a_saved_table_with_other_column_names(tmp_path):
    tables(6, 5, 3).rename_columns({"image": "img", "label": "kind"}).save_to_disk(str(tmp_path))
    dd = load_images(tmp_path)
    assert summary(dd)[0] == NAMES
    np.testing.assert_array_equal(np.stack(dd["test"]["image"][:]), noise(9, 6, 5, 3, seed=1))


def test_a_name_with_text_labels_and_an_unlabelled_test_split(monkeypatch):
    images = [Image.new("RGB", (3 + i, 3)) for i in range(4)]
    dd = of(photo=images, label=["dog", "cat", "dog", None])
    dd["test"] = of(photo=images, label=[None] * 4)["test"]
    monkeypatch.setattr(datasets, "load_dataset", {"owner/pets": dd}.get)
    names, train, test = summary(load_images("owner/pets"))
    assert (names, sorted(train), test) == (["cat", "dog"], [0, 1], [1])


@pytest.mark.parametrize(
    ("train", "test"),
    [("training_set", "test_set"), ("seg_train/seg_train", "seg_test/seg_test"), ("Train2017", "val2017")],
)
def test_splits_that_are_named_alike_are_not_taken_for_classes(tmp_path, train, test):
    fill(tmp_path, f"{train}/cat/1.png", f"{train}/dog/1.png", f"{test}/dog/1.png", "seg_pred/1.png")
    assert summary(load_images(tmp_path)) == (["cat", "dog"], [0, 1], [1])


def test_classes_that_are_named_like_splits_stay_classes(tmp_path):
    fill(tmp_path, *(f"{name}/{i}.png" for name in ("car", "test_dummy", "train_dummy") for i in (1, 2)))
    assert summary(load_images(tmp_path))[0] == ["car", "test_dummy", "train_dummy"]


@pytest.mark.parametrize(("size", "expected"), [((512, 256), (512, 256)), ((1000, 500), (224, 112))])
def test_photos_of_one_size_keep_it_only_if_it_is_small(tmp_path, size, expected):
    for name in "a/1.png", "a/2.png", "b/1.png":
        save(tmp_path / name, Image.new("L", size))
    assert load_images(tmp_path)["train"][0]["image"].size == expected


def test_a_folder_given_as_an_image_is_not_called_damaged(tmp_path):
    with pytest.raises(IsADirectoryError):
        load_image(tmp_path)
