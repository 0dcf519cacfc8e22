"""Moving many small images between Arrow columns and arrays, without opening each one."""

from __future__ import annotations

import os
import re
import struct
import uuid
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from datasets import Dataset

_NETPBM_HEADER = re.compile(rb"P([56])\n(\d+) (\d+)\n255\n")
_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_MODES = {0: "L", 2: "RGB"}
_CHUNK_BYTES = 2**30  # an Arrow binary array holds under 2 GiB
_STRIP_BYTES = 2**20


def image_table(pixels: np.ndarray, labels: np.ndarray, class_names: Sequence[str]) -> Dataset:
    """A table with the columns `image` and `label`, from uint8 `pixels` laid out (N, H, W) or (N, H, W, C).

    Each image is stored as an uncompressed PGM or PPM file, which PIL opens and `read_pixels` only has to view.
    """
    import datasets
    import pyarrow as pa

    n, height, width, *channels = pixels.shape
    header = f"P{6 if channels == [3] else 5}\n{width} {height}\n255\n".encode()
    files = np.empty((n, len(header) + pixels[0].size), np.uint8)
    files[:, : len(header)] = np.frombuffer(header, np.uint8)
    files[:, len(header) :] = pixels.reshape(n, -1)
    chunks = []
    for part in np.array_split(files, min(n, -(-files.size // _CHUNK_BYTES))):
        offsets = np.arange(len(part) + 1, dtype=np.int32) * part.shape[1]
        blobs = pa.Array.from_buffers(pa.binary(), len(part), [None, pa.py_buffer(offsets), pa.py_buffer(part)])
        chunks.append(pa.StructArray.from_arrays([blobs, pa.nulls(len(part), pa.string())], ["bytes", "path"]))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=list(class_names)))
    label_column = pa.Array.from_buffers(pa.int64(), n, [None, pa.py_buffer(labels.astype(np.int64))])
    table = pa.Table.from_arrays([pa.chunked_array(chunks), label_column], schema=features.arrow_schema)
    # Without a fingerprint, `datasets` would pickle and hash every pixel.
    return datasets.Dataset(table, datasets.DatasetInfo(features=features), fingerprint=uuid.uuid4().hex[:16])


def read_pixels(column: Any) -> np.ndarray | None:
    """An Arrow column of images as uint8 (N, H, W, C), if all are plain PGM, PPM or PNG files of one shape."""
    import pyarrow as pa

    if column.nbytes > _CHUNK_BYTES and len(column) > 1:  # too much to join into one Arrow array
        first_half = read_pixels(column[: len(column) // 2])
        second_half = None if first_half is None else read_pixels(column[len(column) // 2 :])
        if first_half is None or second_half is None or first_half.shape[1:] != second_half.shape[1:]:
            return None
        return np.concatenate([first_half, second_half])
    images = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    blobs = images.field("bytes")
    if not len(blobs) or images.null_count or blobs.null_count or blobs.type != pa.binary():
        return None
    first = blobs[0].as_py()
    if header := _NETPBM_HEADER.match(first):
        return _view_netpbm(blobs, header)
    return _decode_pngs(blobs, first[:33]) if first.startswith(_PNG_START) and len(first) > 33 else None


def _view_netpbm(blobs: Any, header: re.Match[bytes]) -> np.ndarray | None:
    shape = int(header[3]), int(header[2]), 1 if header[1] == b"5" else 3
    _, offset_buffer, data = blobs.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32, len(blobs) + 1, 4 * blobs.offset)
    if (np.diff(offsets) != header.end() + np.prod(shape)).any():
        return None
    files = np.frombuffer(data, np.uint8)[offsets[0] : offsets[-1]].reshape(len(blobs), -1)
    if (files[:, : header.end()] != files[0, : header.end()]).any():
        return None
    return files[:, header.end() :].reshape(-1, *shape)


def _decode_pngs(blobs: Any, header: bytes) -> np.ndarray | None:
    width, height, depth, colour, _, _, interlaced = struct.unpack(">IIBBBBB", header[16:29])
    mode = _PNG_MODES.get(colour, "")
    if depth != 8 or interlaced or not 0 < height * width * len(mode) <= _STRIP_BYTES:
        return None
    pixels = np.empty((len(blobs), height, width, len(mode)), np.uint8)
    return pixels if all(in_threads(partial(_decode_strip, blobs, header, mode, pixels), pixels)) else None


def _decode_strip(blobs: Any, header: bytes, mode: str, pixels: np.ndarray, part: slice) -> bool:
    """Opening a small PNG costs more than decoding it, so this joins many into one tall image and decodes that."""
    import pyarrow as pa
    from PIL import Image

    files, (n, height, width, channels) = blobs[part].to_pylist(), pixels[part].shape
    # Only files of a header, one data chunk and the end mark: any other chunk may change the picture.
    if not all(file.startswith(header + max(len(file) - 57, 0).to_bytes(4) + b"IDAT") for file in files):
        return False
    # A PNG row may refer to the one above it, so each image gets a row of zeros on top.
    rows = np.zeros((n, 1 + height, 1 + width * channels), np.uint8)
    try:
        # Arrow inflates a run of zlib streams in one call, without the GIL.
        stream = pa.CompressedInputStream(pa.py_buffer(b"".join([file[41:-16] for file in files])), "gzip")
        rows[:, 1:] = np.frombuffer(stream.read(rows[:, 1:].size + 1), np.uint8).reshape(rows[:, 1:].shape)
        strip = Image.frombytes(mode, (width, n * (1 + height)), zlib.compress(rows.data, 0), "zip", mode)
    except (OSError, ValueError):
        return False  # PIL will say what is wrong with the file
    pixels[part] = np.asarray(strip).reshape(n, 1 + height, width, channels)[:, 1:]
    return True


def in_threads(fill: Callable[[slice], Any], pixels: np.ndarray) -> list[Any]:
    """Call `fill` on slices of at most a megabyte of `pixels`, side by side. Decoders work without the GIL."""
    threads = min(8, os.cpu_count() or 1)
    step = max(1, min(_STRIP_BYTES // pixels[0].size, len(pixels) // threads))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(fill, [slice(start, start + step) for start in range(0, len(pixels), step)]))


def as_pil_images(pixels: np.ndarray) -> list[Any]:
    """uint8 (N, H, W, C) pixels as PIL images that own their memory."""
    from PIL import Image

    _, height, width, channels = pixels.shape
    mode = "L" if channels == 1 else "RGB"
    if channels > 1:
        return [Image.frombytes(mode, (width, height), image) for image in pixels]
    # Cutting up one tall image is quicker than making many.
    strip = Image.frombytes(mode, (width, len(pixels) * height), pixels)
    return [strip._new(strip.im.crop((0, top, width, top + height))) for top in range(0, strip.height, height)]
