import io
import random

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from miniai.datasets import fashion_mnist_arrays, pixels
from tests.datasets.tables import noise, table


def column(images):
    return table(images).data.column("image")


def test_joined_pngs_decode_to_their_pixels(monkeypatch):
    monkeypatch.setattr(pixels, "_STRIP_BYTES", 5000)
    clothes = fashion_mnist_arrays(sample=True)[1][0][:200]  # smooth, so every kind of PNG row filter is used
    shapes = [(random.randint(1, 9), random.randint(1, 20), random.randint(1, 20)) for _ in range(10)]
    for images in [clothes, *(noise(*shape, *colour) for shape in shapes for colour in ((), (3,)))]:
        np.testing.assert_array_equal(pixels.read_pixels(column(images)).reshape(images.shape), images)


def test_other_files_are_left_to_pil():
    assert pixels.read_pixels(column([noise(4, 6), noise(6, 4)])) is None
    assert pixels.read_pixels(column(noise(2, 4, 4, 4))) is None
    exif, turned, plain = Image.Exif(), io.BytesIO(), io.BytesIO()
    exif[0x0112] = 3
    Image.fromarray(noise(4, 4)).save(turned, "PNG", exif=exif)
    Image.fromarray(noise(4, 4)).save(plain, "PNG")
    damaged = plain.getvalue()[:50] + b"\0\0" + plain.getvalue()[52:]
    for file in turned.getvalue(), damaged, plain.getvalue()[:-20]:
        assert pixels.read_pixels(pa.chunked_array([[{"bytes": file}]])) is None


@pytest.mark.parametrize("shape", [(9, 4, 5), (9, 4, 5, 3)])
def test_a_table_in_several_chunks_gives_its_pixels_back(shape, monkeypatch):
    monkeypatch.setattr(pixels, "_CHUNK_BYTES", 150)
    images = noise(*shape)
    made = pixels.image_table(images, np.zeros(9), ["a"])
    np.testing.assert_array_equal(np.stack(made["image"][:]), images)
    np.testing.assert_array_equal(pixels.read_pixels(made.data.column("image")[2:]).reshape(7, *shape[1:]), images[2:])
