"""CULane's `list` folder. Its paths start with a slash, yet are relative to the data set's root."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from safetrain import InputError
from safetrain.data import read_lines

from .lanes import SLOTS
from .metric import CATEGORIES

TRAINING_ROW = re.compile(rf"(.+?\.(?:jpe?g|png))\s+(.+\.\w+)((?:\s+[01]){{{SLOTS}}})", re.IGNORECASE)


def _relative(path: str) -> str:
    return path.replace("\\", "/").removeprefix("./").lstrip("/")


def require_files(root: Path, names: Iterable[str], what: str) -> None:
    """Before a run starts, and not hours into it."""
    if missing := [name for name in names if not (root / name).is_file()]:
        others = f", and so are {len(missing) - 1} more" if missing[1:] else ""
        raise InputError(f"the {what} {root / missing[0]} is missing{others}; unpack every archive into data.root")


def read_training_list(path: Path) -> tuple[list[str], list[str], np.ndarray]:
    """Frames, their label maps, and their existence flags [N, 4]."""
    frames, masks, flags = [], [], []
    for number, line in read_lines(path):
        if not (row := TRAINING_ROW.fullmatch(line)):
            raise InputError(f"{path}:{number} must be `FRAME.jpg LABELS.png` and {SLOTS} flags, each 0 or 1: `{line}`")
        frames.append(_relative(row[1]))
        masks.append(_relative(row[2]))
        flags.append(row[3].split())
    return frames, masks, np.array(flags, dtype=np.float32)


def read_frame_list(path: Path) -> list[str]:
    return [_relative(line) for _, line in read_lines(path)]


def split_frames(root: Path, split: str) -> list[str]:
    """The frames of `val` or `test`."""
    plain, labelled = root / "list" / f"{split}.txt", root / "list" / f"{split}_gt.txt"
    if plain.exists():
        return read_frame_list(plain)
    if labelled.exists():
        return read_training_list(labelled)[0]
    advice = ", or train without validation: trainer.limit_val_batches=0" if split == "val" else ""
    raise InputError(f"there is no {plain}; unpack list.tar.gz into data.root{advice}")


def category_list(root: Path, category: str) -> Path:
    return root / "list" / "test_split" / f"test{CATEGORIES.index(category)}_{category}.txt"


def read_categories(root: Path) -> dict[str, str]:
    """The category of each test frame that has one."""
    paths = {category: category_list(root, category) for category in CATEGORIES}
    return {frame: category for category, path in paths.items() if path.exists() for frame in read_frame_list(path)}
