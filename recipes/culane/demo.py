"""Drawn roads in CULane's layout and frame size: up to four painted lines that bend towards a horizon."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from .lanes import FRAME_HEIGHT, FRAME_WIDTH, Lane, lanes_name, write_lanes
from .lists import category_list

FRAMES = {"train": 160, "val": 48, "test": 25}
CATEGORIES = ("normal", "curve", "night", "normal", "curve", "night", "normal", "cross")  # taken in turn
HORIZON = 250


def _lanes(category: str, rng: np.random.Generator) -> dict[int, Lane]:
    if category == "cross":
        return {}
    ys = np.arange(FRAME_HEIGHT, HORIZON + 30, -10)
    nearness = (ys - HORIZON) / (FRAME_HEIGHT - HORIZON)
    bend = rng.uniform(-1, 1) * (200 if category == "curve" else 30) * (1 - nearness) ** 2
    centre, drift, spacing = FRAME_WIDTH / 2 + rng.uniform(-60, 60), rng.uniform(-0.15, 0.15), rng.uniform(520, 680)
    lanes = {}
    for slot in [slot for slot in (1, 2, 3, 4) if slot in (2, 3) or rng.random() < 0.6]:
        xs = centre + bend + (slot - 2.5 + drift) * spacing * nearness
        lanes[slot] = np.stack([xs, ys], 1)[(xs > -40) & (xs < FRAME_WIDTH + 40)]
    return lanes


def _paint(lanes: dict[int, Lane], category: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The frame and its label map."""
    light = rng.uniform(0.4, 0.6) if category == "night" else rng.uniform(0.8, 1.0)
    ground = rng.uniform(60, 110) + rng.normal(0, 8, (12, 32, 1)) + rng.normal(0, 3, 3)
    ground[: 12 * HORIZON // FRAME_HEIGHT] += (40, 70, 110)  # the sky
    frame = cv2.resize((light * ground).clip(0, 255).astype(np.uint8), (FRAME_WIDTH, FRAME_HEIGHT))
    mask = np.zeros((FRAME_HEIGHT, FRAME_WIDTH), np.uint8)
    for slot, lane in lanes.items():
        path = [lane.round().astype(np.int32)]
        paint = (245, 215, 90) if rng.random() < 0.3 else (245, 245, 245)
        cv2.polylines(frame, path, False, [light * value for value in paint], int(rng.integers(10, 17)), cv2.LINE_AA)
        cv2.polylines(mask, path, False, slot, 16)
    for _ in range(rng.integers(3)):  # vehicles, behind which the labels go on
        x, y = rng.integers(400, FRAME_WIDTH - 500), rng.integers(HORIZON - 10, HORIZON + 50)
        frame[y : y + 60, x : x + 90] = light * rng.uniform(20, 200, 3)
    return frame, mask


def write_roads(root: Path) -> None:
    rng = np.random.default_rng(0)
    lists: dict[Path, list[str]] = {}
    for split, count in FRAMES.items():
        clip = f"driver_demo/{split}.MP4"
        (root / clip).mkdir(parents=True)
        (root / "laneseg_label_w16" / clip).mkdir(parents=True)
        for number in range(count):
            category, name = CATEGORIES[number % len(CATEGORIES)], f"{clip}/{number:05}.jpg"
            lanes = _lanes(category, rng)
            frame, mask = _paint(lanes, category, rng)
            Image.fromarray(frame).save(root / name)
            write_lanes(root / lanes_name(name), lanes.values())
            lists.setdefault(root / "list" / f"{split}.txt", []).append(f"/{name}\n")
            if split == "test":
                lists.setdefault(category_list(root, category), []).append(f"{name}\n")
            if split == "train":
                mask_name = f"laneseg_label_w16/{clip}/{number:05}.png"
                Image.fromarray(mask).save(root / mask_name, compress_level=1)
                flags = " ".join(str(int(slot in lanes)) for slot in (1, 2, 3, 4))
                lists.setdefault(root / "list" / "train_gt.txt", []).append(f"/{name} /{mask_name} {flags}\n")
    for path, lines in lists.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(lines))
