"""Turning one image, of any mode and size, into uint8 pixels."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from PIL.Image import Image

Size = int | tuple[int, int] | list[int] | None


def count_channels(image: Image) -> int:
    """1 for a grey image, 3 for a colour one. Transparency is no channel."""
    return 1 if image.getbands()[0] in ("1", "L", "I", "F") and image.mode != "LAB" else 3


def checked_shape(size: Size, channels: int | None) -> tuple[int, int] | None:
    """`size` as (height, width), once it and `channels` are found valid."""
    if channels not in (None, 1, 3):
        raise ValueError(f"`channels` is {channels!r}, but must be 1 (grey) or 3 (colour).")
    if size is None:
        return None
    sides = tuple(size) if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, int) and side > 0 for side in sides):
        raise ValueError(f"`size` is {size!r}, but must be a positive number of pixels, or (height, width).")
    return sides[0], sides[1]


def to_pixels(image: Image, shape: tuple[int, int] | None = None, channels: int | None = None) -> np.ndarray:
    """`image` as uint8 (H, W, C): laid on white if transparent, scaled to cover `shape`, and cropped at the centre."""
    from PIL import Image, ImageOps

    mode = "L" if (channels or count_channels(image)) == 1 else "RGB"
    if image.getbands()[0] in ("I", "F"):  # PIL's own conversion would clip these at 255
        values, white = np.asarray(image), 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"An image of mode {image.mode} has values outside 0 to {white}. Scale it to that range.")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != mode:
        image = image.convert(mode)
    if shape is not None and image.size != shape[::-1]:
        image = ImageOps.fit(image, shape[::-1], Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(image.height, image.width, -1)


@contextmanager
def opened(path: Path) -> Iterator[Image]:
    """The image in a file, not yet decoded. Any failure to read it names the file."""
    from PIL import Image

    try:
        # Given a path, PIL maps the file into memory, which garbles a rotated TIFF.
        with path.open("rb") as file, Image.open(file) as image:
            yield image
    except (FileNotFoundError, IsADirectoryError, PermissionError):  # they name it, and it may be whole
        raise
    except Image.UnidentifiedImageError:
        raise ValueError(f"Cannot read the image {path}: it is in no known format. Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {path}: {error}. Replace or remove the file.") from None


def file_pixels(path: Path, shape: tuple[int, int] | None, channels: int | None) -> np.ndarray:
    """`to_pixels` of an image file, turned upright as its EXIF data says."""
    from PIL import ImageOps

    with opened(path) as image:
        if shape is not None:
            image.draft(None, (2 * max(shape),) * 2)  # a large JPEG decodes several times faster at a smaller scale
        ImageOps.exif_transpose(image, in_place=True)
        return to_pixels(image, shape, channels)


def load_image(path: str | Path, size: Size = None, channels: int | None = None) -> Tensor:
    """One image file as the uint8 (C, H, W) tensor that `load_images` stores for it. Divide by 255 for a model."""
    pixels = file_pixels(Path(path).expanduser(), checked_shape(size, channels), channels)
    return torch.from_numpy(pixels.transpose(2, 0, 1).copy())
