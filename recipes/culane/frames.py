"""CULane's samples. A frame is resized whole, with Pillow as for the published runs, and stays uint8 [H, W, 3]."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from safetrain import InputError
from safetrain.data import StringTable, list_images, read_label_map, read_rgb

from .lanes import FRAME_HEIGHT, FRAME_WIDTH, SLOTS, lanes_name, read_lanes
from .lists import read_categories, read_training_list, require_files, split_frames

IGNORED = 255


def _tensor(picture: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(picture))


class Frames(Dataset):
    """Pictures of any size, without labels. `size` is Pillow's (width, height)."""

    def __init__(self, folder: Path, names: list[str], size: tuple[int, int], upright: bool = False) -> None:
        require_files(folder, names, "frame")
        self.folder, self.names, self.size, self.upright = folder, StringTable(names), size, upright

    @classmethod
    def at(cls, path: Path, size: tuple[int, int]) -> "Frames":
        """The user's own picture, or folder of them."""
        folder, names = (path, list(list_images(path))) if path.is_dir() else (path.parent, [path.name])
        if not names:
            raise InputError(f"data.predict_path is `{path}`, which holds no images")
        owners: dict[str, str] = {}
        for name in names:
            if (first := owners.setdefault(lanes_name(name), name)) != name:
                raise InputError(f"{first} and {name} in {folder} would share {lanes_name(name)}; rename one")
        return cls(folder, names, size, upright=True)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, index: int) -> Image.Image:
        return read_rgb(self.folder / self.names[index], upright=self.upright)

    def resized(self, index: int) -> Image.Image:
        return self.read(index).resize(self.size, Image.Resampling.BILINEAR)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self.names[index]
        source = {"path": self.folder / name, "upright": self.upright}
        return {"images": _tensor(self.resized(index)), "names": name, "sources": source}


class ScoredFrames(Frames):
    """The frames of `val` or `test`, each with its true lanes and its category, if any."""

    def __init__(self, root: Path, split: str, size: tuple[int, int]) -> None:
        names = split_frames(root, split)
        super().__init__(root, names, size)
        # The official evaluator would score a missing file as a road without lanes.
        require_files(root, map(lanes_name, names), "truth file")
        category_of = read_categories(root) if split == "test" else {}
        self.categories = [category_of.get(name) for name in names]

    def read(self, index: int) -> Image.Image:
        frame = super().read(index)
        if frame.size != (FRAME_WIDTH, FRAME_HEIGHT):
            raise InputError(
                f"{self.folder / self.names[index]} is {frame.width} x {frame.height}, "
                f"but CULane's metric is defined on frames of {FRAME_WIDTH} x {FRAME_HEIGHT}"
            )
        return frame

    def __getitem__(self, index: int) -> dict[str, Any]:
        lanes = read_lanes(self.folder / lanes_name(self.names[index]))
        return {**super().__getitem__(index), "lanes": lanes, "categories": self.categories[index]}


class TrainingFrames(Frames):
    """Frames and their label maps, turned together by up to `rotation` degrees, and their existence flags."""

    def __init__(self, root: Path, size: tuple[int, int], rotation: float) -> None:
        names, masks, self.flags = read_training_list(root / "list" / "train_gt.txt")
        super().__init__(root, names, size)
        require_files(root, masks, "label map")
        self.masks, self.rotation = StringTable(masks), rotation

    def _mask(self, index: int) -> Image.Image:
        path = self.folder / self.masks[index]
        labels = np.asarray(Image.fromarray(read_label_map(path)).resize(self.size, Image.Resampling.NEAREST))
        known = labels <= SLOTS
        if self.flags[index].any() and not known.all() and not labels[known].any():
            raise InputError(f"{path} marks its lanes with values up to {labels.max()}; lane slots are 1 to {SLOTS}")
        return Image.fromarray(np.where(known, labels, IGNORED).astype(np.uint8))

    def __getitem__(self, index: int) -> dict[str, Any]:
        angle = random.uniform(-self.rotation, self.rotation)
        return {
            "images": _tensor(self.resized(index).rotate(angle, Image.Resampling.BILINEAR)),
            "masks": _tensor(self._mask(index).rotate(angle, Image.Resampling.NEAREST, fillcolor=IGNORED)),
            "existence": torch.tensor(self.flags[index]),
        }
