"""Coloured shapes between a sky and a ground, written as COCO and COCO-Stuff are laid out."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle
from PIL import Image

IMAGES = {"train2017": 240, "val2017": 40}
# Category id to name, number of corners and colour. The ids have gaps, as COCO's do.
SHAPES = {1: ("disc", 24, (220, 60, 50)), 3: ("diamond", 4, (240, 210, 60)), 7: ("triangle", 3, (150, 60, 210))}
SKY, GROUND = 156, 123
CELL = 48  # an image is two cells each way, and a cell is 48 by 64 pixels or 64 by 48


def _outline(corners: int, cell: np.ndarray, origin: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A regular polygon, stretched to a random box within a cell."""
    angles = 2 * np.pi * np.arange(corners) / corners
    points = np.stack([np.sin(angles), -np.cos(angles)], 1)
    points = (points - points.min(0)) / np.ptp(points, axis=0)
    size = rng.uniform(26, cell - 2)
    return (origin + rng.uniform(1, cell - size - 1) + points * size).round(2)


def _scene(rng: np.random.Generator, objects: int) -> tuple[np.ndarray, np.ndarray, list[dict[str, Any]]]:
    cell = rng.permutation([CELL, CELL * 4 // 3])
    width, height = map(int, 2 * cell)
    above = np.broadcast_to(np.arange(height)[:, None] < rng.uniform(0.3, 0.7) * height, (height, width))
    pixels = np.where(above[..., None], rng.normal((130, 170, 220), 15), rng.normal((70, 130, 70), 15))
    stuff = np.where(above, SKY, GROUND).astype(np.uint8)
    annotations = []
    for place in rng.permutation(list(product(range(2), repeat=2)))[:objects]:
        category = int(rng.choice(list(SHAPES)))
        _, corners, colour = SHAPES[category]
        points = _outline(corners, cell, place * cell, rng)
        polygon = points.flatten().tolist()
        inside = rle.decode(rle.fr_poly(polygon, height, width)) > 0
        pixels[inside], stuff[inside] = rng.normal(colour, 15), category - 1
        box = [*points.min(0), *np.ptp(points, axis=0).round(2)]
        annotations.append({"category_id": category, "bbox": box, "area": int(inside.sum()), "segmentation": [polygon]})
    return (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8), stuff, annotations


def write_shapes(root: Path) -> None:
    rng = np.random.default_rng(0)
    (root / "annotations").mkdir()
    for split, count in IMAGES.items():
        for folder in (root / split, root / "stuffthingmaps" / split):
            folder.mkdir(parents=True)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            pixels, stuff, objects = _scene(rng, objects=int(rng.integers(2, 5)) if number % 20 else 0)
            name = f"{number:012}"
            Image.fromarray(pixels).save(root / split / f"{name}.jpg", quality=92)
            Image.fromarray(stuff).save(root / "stuffthingmaps" / split / f"{name}.png")
            images.append({"id": number, "file_name": f"{name}.jpg", "height": len(stuff), "width": len(stuff[0])})
            for found in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": number, "iscrowd": 0, **found})
        categories = [{"id": category, "name": name} for category, (name, _, _) in SHAPES.items()]
        content = {"images": images, "annotations": annotations, "categories": categories}
        (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(content))
