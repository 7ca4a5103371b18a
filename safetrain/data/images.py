"""Decoding images by their content, whatever their name says."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError


@contextmanager
def _decoded(path: str | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            image.load()
            yield image
    except Exception as error:  # each of Pillow's decoders fails in its own way
        raise InputError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def read_rgb(path: str | Path, *, upright: bool = False) -> Image.Image:
    """An 8-bit RGB image. `upright` applies its EXIF rotation: ask for that only if the labels were made that way."""
    with _decoded(path) as image:
        if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
            raise ValueError("its 32-bit pixels do not say which value is white; save it with 8 or 16 bits")
        if upright:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 instead of scaling it
            return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
        image.info.pop("transparency", None)  # alpha is dropped, as torchvision drops it
        return image if image.mode == "RGB" else image.convert("RGB")


def read_label_map(path: str | Path) -> np.ndarray:
    """Class indices as [H, W]. A palette image gives its indices; a colour image must be grey."""
    with _decoded(path) as image:
        labels = np.array(image, dtype=np.uint8 if image.mode == "1" else None)
    if labels.ndim == 2:
        return labels
    if labels.shape[2] > 2 and (labels[..., :3] != labels[..., :1]).any():
        raise InputError(f"{path} is a colour picture, but a label map holds one class index for each pixel")
    return np.ascontiguousarray(labels[..., 0])
