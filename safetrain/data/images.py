"""Decoding images by their content, whatever their name says."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from ..errors import InputError


def _decode(path: str | Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            image.load()
            return image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None


def read_rgb(path: str | Path, *, upright: bool = False) -> Image.Image:
    """An 8-bit RGB image. `upright` applies its EXIF rotation: ask for that only if the labels were made that way."""
    image = _decode(path)
    if upright:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 instead of scaling it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def read_label_map(path: str | Path) -> np.ndarray:
    """Class indices as [H, W]. A palette image gives its indices; a colour image must be grey."""
    labels = np.array(_decode(path))
    if labels.ndim == 2:
        return labels
    if labels.shape[2] > 2 and (labels[..., :3] != labels[..., :1]).any():
        raise InputError(f"{path} is a colour picture, but a label map holds one class index for each pixel")
    return np.ascontiguousarray(labels[..., 0])
