import io

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from miniai.datasets import pixels
from miniai.datasets.pixels import small_pngs
from tests.datasets.tables import noise, table


@pytest.mark.parametrize("shape", [(9, 4, 5), (9, 4, 5, 3)])
def test_pil_and_a_view_both_give_a_tables_pixels_back(shape, monkeypatch):
    images = noise(*shape)
    files = pixels.as_files(images)
    view = pixels.view_pixels(pixels.image_table(files, np.zeros(9), ["a"]).data.column("image")[2:])
    np.testing.assert_array_equal(view.reshape(7, *shape[1:]), images[2:])
    assert np.shares_memory(view, files)
    monkeypatch.setattr(pixels, "CHUNK_BYTES", 150)
    in_chunks = pixels.image_table(files, np.zeros(9), ["a"])
    np.testing.assert_array_equal(np.stack(in_chunks["image"][:]), images)
    assert pixels.view_pixels(in_chunks.data.column("image")) is None


def test_other_files_are_left_to_pil():
    assert pixels.view_pixels(table(noise(2, 4, 4)).data.column("image")) is None
    wide, tall = (pixels.image_table(pixels.as_files(noise(1, *s)), np.zeros(1), ["a"]) for s in ((4, 6), (6, 4)))
    assert pixels.view_pixels(datasets.concatenate_datasets([wide, tall]).data.column("image")) is None


def png_column(images, **last_options):
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files):
        Image.fromarray(image).save(file, "PNG", **(last_options if file is files[-1] else {}))
    return pa.chunked_array([[{"bytes": file.getvalue()} for file in files]])


@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3)])
def test_bare_pngs_are_decoded_exactly_and_all_others_are_left_to_be_opened(shape):
    images = np.random.default_rng(0).integers(256, size=(6, *shape), dtype=np.uint8)
    assert np.array_equal(small_pngs(png_column(images)), images.reshape(6, 5, 7, -1))
    assert np.array_equal(small_pngs(png_column(images)[2:]), images[2:].reshape(4, 5, 7, -1))
    (turned := Image.Exif())[0x0112] = 3
    assert small_pngs(png_column(images), "RGBA") is None
    assert small_pngs(png_column(images, exif=turned)) is None
    assert small_pngs(png_column(images, transparency=0 if len(shape) == 2 else (0, 0, 0))) is None
    assert small_pngs(png_column([*images, images[0, :4]])) is None
