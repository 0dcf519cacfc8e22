"""Tables of images that need not be opened one by one: uncompressed ones, which an array can view, and bare PNG files.

An uncompressed image is a PGM or PPM file, a short header and the pixels, so `datasets` and PIL can read it too.
"""

from __future__ import annotations

import io
import re
import uuid
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from miniai.datasets.images import ImageFormat

if TYPE_CHECKING:
    from datasets import Dataset

CHUNK_BYTES = 2**31 - 1  # the most that one Arrow array holds
_HEADER = re.compile(rb"P(?P<kind>[56])\n(# fit (?P<fit>\w+), white (?P<white>\d+)\n)?(?P<w>\d+) (?P<h>\d+)\n255\n")


def header_for(shape: Sequence[int], made_by: ImageFormat | None = None) -> bytes:
    """The header for pixels (H, W, C). Its comment keeps `made_by` through whatever leaves the images as they are."""
    height, width, channels = shape
    comment = f"# fit {made_by.fit}, white {made_by.white or 0}\n" if made_by else ""
    return f"P{5 if channels == 1 else 6}\n{comment}{width} {height}\n255\n".encode()


def as_files(pixels: np.ndarray, made_by: ImageFormat | None = None) -> np.ndarray:
    """uint8 images (N, H, W) or (N, H, W, C) as an array with the bytes of one file in each row."""
    header = np.frombuffer(header_for(np.atleast_3d(pixels[0]).shape, made_by), np.uint8)
    return np.hstack([np.broadcast_to(header, (len(pixels), len(header))), pixels.reshape(len(pixels), -1)])


def image_table(files: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> Dataset:
    """A table with the columns `image` and `label`, which shares the memory of `files`."""
    import datasets
    import pyarrow as pa

    chunks, step = [], CHUNK_BYTES // files.shape[1]
    for part in np.split(files, range(step, len(files), step)):
        offsets = np.arange(len(part) + 1, dtype=np.int32) * part.shape[1]
        blobs = pa.Array.from_buffers(pa.binary(), len(part), [None, pa.py_buffer(offsets), pa.py_buffer(part)])
        chunks.append(pa.StructArray.from_arrays([blobs, pa.nulls(len(part), pa.string())], ["bytes", "path"]))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(class_names)))
    label_column = pa.Array.from_buffers(pa.int64(), len(files), [None, pa.py_buffer(labels.astype(np.int64))])
    table = pa.Table.from_arrays([pa.chunked_array(chunks), label_column], schema=features.arrow_schema)
    # Without a fingerprint, `datasets` would pickle and hash every pixel.
    return datasets.Dataset(table, datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex[:16])


def _first_header(column: Any) -> re.Match[bytes] | None:
    return _HEADER.match((column[0].as_py() or {}).get("bytes") or b"")


def _shape(header: re.Match[bytes]) -> tuple[int, int, int]:
    return int(header["h"]), int(header["w"]), 1 if header["kind"] == b"5" else 3


def format_of(column: Any) -> ImageFormat | None:
    """The format in which `load_images` made an Arrow column of images, or None if it did not."""
    if (header := _first_header(column)) is None or not header["fit"]:
        return None
    height, width, channels = _shape(header)
    return ImageFormat((height, width), channels, header["fit"].decode(), int(header["white"]) or None)


def view_pixels(column: Any) -> np.ndarray | None:
    """An Arrow column of images as uint8 (N, H, W, C), if they are uncompressed, alike, and fit in one array."""
    import pyarrow as pa

    if (header := _first_header(column)) is None or (column.num_chunks > 1 and column.nbytes > CHUNK_BYTES):
        return None
    images = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    blobs = images.field("bytes")
    if images.null_count or blobs.null_count or blobs.type != pa.binary():
        return None
    _, offset_buffer, data = blobs.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(blobs) + 1, 4 * blobs.offset)
    if (np.diff(offsets) != header.end() + np.prod(_shape(header))).any():
        return None
    files = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].reshape(len(blobs), -1)
    if (files[:, : header.end()] != files[0, : header.end()]).any():
        return None
    return files[:, header.end() :].reshape(-1, *_shape(header))


def small_pngs(column: Any, wanted_mode: str | None = None) -> np.ndarray | None:
    """An Arrow column of small PNG files as uint8 (N, H, W, C), if they are alike and hold nothing but pixels.

    Opening such a file takes several times as long as decoding it. All others, and damaged ones, are left to be opened.
    """
    from PIL import Image

    files = (blob.as_py() or b"" for chunk in column.chunks for blob in chunk.field("bytes"))
    if column.null_count or not _is_bare_png(first := next(files, b"")):
        return None
    with Image.open(io.BytesIO(first)) as image:
        mode, size = image.mode, image.size
    if wanted_mode not in (None, mode):
        return None
    pixels = bytearray()
    for file in chain([first], files):
        if file[:33] != first[:33] or not _is_bare_png(file):
            return None
        try:
            pixels += Image.frombytes(mode, size, file[41:-16], "zip", mode).tobytes()
        except (OSError, ValueError):
            return None
    return np.frombuffer(pixels, np.uint8).reshape(len(column), *size[::-1], -1)


def _is_bare_png(file: bytes) -> bool:
    """Whether it is 8-bit grey or RGB and not interlaced, with one chunk of data between its header and its end."""
    is_one_chunk = file[37:41] == b"IDAT" and len(file) == int.from_bytes(file[33:37]) + 57
    return file.startswith(b"\x89PNG") and file[24:29] in (b"\x08\0\0\0\0", b"\x08\x02\0\0\0") and is_one_chunk
