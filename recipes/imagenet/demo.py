"""Six kinds of texture in random colours: classes that survive cropping, flipping and colour changes."""

from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = ("checks", "columns", "dots", "rows", "smooth", "speckle")
IMAGES_PER_CLASS = {"train": 160, "val": 32}


def _texture(kind: str, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """[H, W] in 0..1."""
    period = rng.uniform(0.1, 0.2) * min(height, width)
    y, x = 2 * np.pi * (np.mgrid[:height, :width] / period + rng.random((2, 1, 1)))
    if kind == "speckle":
        return rng.random((height // 2 + 1, width // 2 + 1)).repeat(2, 0).repeat(2, 1)[:height, :width] > 0.5
    return {
        "checks": np.sin(x) * np.sin(y) > 0,
        "columns": np.sin(x) > 0,
        "dots": np.sin(x) + np.sin(y) > 1.2,
        "rows": np.sin(y) > 0,
        "smooth": (2 + np.sin(x / 12) + np.sin(y / 12)) / 4,
    }[kind]


def write_textures(root: Path, side: int) -> None:
    rng = np.random.default_rng(0)
    for split, count in IMAGES_PER_CLASS.items():
        for kind in CLASSES:
            (root / split / kind).mkdir(parents=True)
            for number in range(count):
                height, width = rng.integers(side, side * 4 // 3 + 1, size=2)
                first, second = rng.permutation([rng.uniform(0, 100, 3), rng.uniform(155, 255, 3)])
                pixels = first + _texture(kind, height, width, rng)[..., None] * (second - first)
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / kind / f"{number}.JPEG", quality=90)
