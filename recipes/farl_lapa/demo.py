"""Cartoon faces in LaPa's layout. The parts vary in place and size, so the alignment alone does not label them."""

import cmath
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from .files import CLASSES, FIVE_POINTS, LANDMARKS
from .geometry import similarity

FACES = {"train": 240, "val": 33, "test": 33}
COLOURS = {
    "background": (140, 150, 135), "skin": (225, 180, 150), "brow": (70, 45, 30), "eye": (240, 240, 250),
    "nose": (200, 135, 105), "upper_lip": (185, 60, 80), "inner_mouth": (55, 15, 30), "lower_lip": (230, 100, 120),
    "hair": (120, 85, 40),
}  # fmt: skip
PALETTE = np.array([COLOURS[name.removeprefix("left_").removeprefix("right_")] for name in CLASSES])
OUTLINE = np.linspace(0, 2 * np.pi, LANDMARKS, endpoint=False)


def _ellipse(x: float, y: float, half_width: float, half_height: float) -> np.ndarray:
    return np.stack([x + half_width * np.cos(OUTLINE), y + half_height * np.sin(OUTLINE)], axis=1)


def _parts(rng: np.random.Generator) -> tuple[list[tuple[str, np.ndarray]], np.ndarray]:
    """Outlines from back to front, and the landmarks. The pupils are at (-1, 0) and (1, 0)."""
    u = rng.uniform
    skin = _ellipse(0, 0.8, u(2.1, 2.5), u(3.0, 3.3))
    nose, mouth, mouth_width, gap, lip = u(0.85, 1.1), u(2.3, 2.6), u(0.8, 1.1), u(0.15, 0.3), u(0.25, 0.4)
    parts = [("hair", _ellipse(u(-0.4, 0.4), u(-0.8, 0), u(2.7, 3.4), u(2.8, 3.5))), ("skin", skin)]
    for side, x in (("left", -1), ("right", 1)):
        parts.append((f"{side}_brow", _ellipse(x * u(0.9, 1.2), u(-1.2, -0.8), u(0.5, 0.7), u(0.18, 0.3))))
        parts.append((f"{side}_eye", _ellipse(x, 0, u(0.45, 0.65), u(0.22, 0.4))))
    parts += [
        ("nose", _ellipse(0, nose, u(0.3, 0.5), u(0.45, 0.65))),
        ("upper_lip", _ellipse(0, mouth - gap, mouth_width, lip)),
        ("lower_lip", _ellipse(0, mouth + gap, mouth_width, lip)),
        ("inner_mouth", _ellipse(0, mouth, mouth_width, gap * 0.8)),
    ]
    landmarks = skin.copy()
    landmarks[FIVE_POINTS] = [(-1, 0), (1, 0), (0, nose), (-mouth_width, mouth), (mouth_width, mouth)]
    return parts, landmarks


def _face(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A photo, its label map and its landmarks."""
    height, width = rng.integers(112, 160, size=2)
    centre = complex(width * rng.uniform(0.4, 0.6), height * rng.uniform(0.4, 0.5))
    pose = similarity(cmath.rect(rng.uniform(10, 14), rng.uniform(-0.5, 0.5)), centre)
    parts, landmarks = _parts(rng)
    labels = np.zeros((height, width), dtype=np.uint8)
    for name, outline in parts:
        cv2.fillPoly(labels, [cv2.transform(outline[None], pose).round().astype(np.int32)], [CLASSES.index(name)])
    colours = (PALETTE + rng.normal(0, 10, PALETTE.shape)) * rng.uniform(0.7, 1.1)
    photo = colours[labels] + rng.normal(0, 6, (height, width, 1))
    return photo.clip(0, 255).astype(np.uint8), labels, cv2.transform(landmarks[None], pose)[0]


def write_faces(root: Path) -> None:
    rng = np.random.default_rng(0)
    for split, count in FACES.items():
        for kind in ("images", "labels", "landmarks"):
            (root / split / kind).mkdir(parents=True)
        for number in range(count):
            photo, labels, landmarks = _face(rng)
            name = f"demo_{number}"
            Image.fromarray(photo).save(root / split / "images" / f"{name}.jpg", quality=92)
            Image.fromarray(labels).save(root / split / "labels" / f"{name}.png")
            np.savetxt(
                root / split / "landmarks" / f"{name}.txt", landmarks, "%.2f", header=str(LANDMARKS), comments=""
            )
