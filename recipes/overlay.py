"""Pictures of predicted labels, and where to write them."""

import colorsys
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from safetrain import InputError

GOLDEN_RATIO = (5**0.5 - 1) / 2  # as a step round the hue circle, it keeps any run of labels far apart


def colour(label: int) -> tuple[int, int, int]:
    red, green, blue = colorsys.hsv_to_rgb((int(label) - 1) * GOLDEN_RATIO % 1, 0.9, 255)
    return round(red), round(green), round(blue)


def overlay(picture: Image.Image, labels: np.ndarray, alpha: float = 0.5) -> Image.Image:
    """A copy of `picture` in which every pixel with a non-zero label in `labels` [H, W] is tinted with its colour."""
    palette = np.array([colour(label) for label in range(int(labels.max(initial=0)) + 1)], dtype=np.uint8)
    opacity = (labels != 0) * np.uint8(round(255 * alpha))
    return Image.composite(Image.fromarray(palette.take(labels, 0)), picture.convert("RGB"), Image.fromarray(opacity))


def output_path(folder: Path, relative_name: str, suffix: str) -> Path:
    """Where the output for an input goes, with its parents made: `x/a.jpg` and `.png` give `folder/x/a.jpg.png`.

    The input's own extension stays, or `a.jpg` and `a.png` would share one output. A leading slash is dropped.
    """
    parts = PurePosixPath(relative_name.lstrip("/")).parts
    if not parts or ".." in parts:
        raise InputError(f"the output for `{relative_name}` would not lie inside {folder}; name it without `..`")
    path = folder.joinpath(*parts[:-1], parts[-1] + suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
