"""Lanes as points on a CULane frame, and their `.lines.txt` files."""

from collections.abc import Iterable
from pathlib import Path, PurePosixPath

import numpy as np

from safetrain import InputError
from safetrain.data import read_lines

FRAME_WIDTH, FRAME_HEIGHT = 1640, 590
SLOTS = 4
FARTHEST = 1e6  # a lane may leave the frame, but beyond this it is no coordinate, and OpenCV's integers overflow

Lane = np.ndarray
"""[points, 2]: x and y, in pixels."""


def lanes_name(frame: str) -> str:
    """`clip.MP4/00000.jpg` gives `clip.MP4/00000.lines.txt`."""
    return str(PurePosixPath(frame).with_suffix(".lines.txt"))


def read_lanes(path: Path) -> list[Lane]:
    lanes = []
    for number, line in read_lines(path):
        try:
            lane = np.array(line.split(), dtype=np.float32).reshape(-1, 2)
        except ValueError:
            lane = None
        if lane is None or not (abs(lane) < FARTHEST).all():
            raise InputError(f"{path}:{number} must hold one lane, as pixels `x y x y ...`; it starts `{line[:60]}`")
        lanes.append(lane)
    return lanes


def write_lanes(path: Path, lanes: Iterable[Lane]) -> None:
    path.write_text("".join("".join(f"{value:g} " for value in lane.ravel().tolist()) + "\n" for lane in lanes))
