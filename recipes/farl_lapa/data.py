"""LaPa as downloaded, aligned and warped in the loader's workers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from safetrain import InputError
from safetrain.data import RecipeData, read_rgb

from .augmentation import Augmentation
from .demo import write_faces
from .files import CLASSES, Face, labelled_faces, read_labels, unlabelled_faces
from .geometry import TanhWarp, sample

STACKED = ("images", "warped_labels")


class WarpedFaces(Dataset):
    """`images` are [size, size, 3] in 0..1: float32, since the gamma would magnify a rounding to 8 bits.

    With an augmentation a sample has `warped_labels`. Without, it has what it takes to get back to the photo,
    and the photo's own `labels` if there are any.
    """

    def __init__(self, faces: list[Face], warp: TanhWarp, augmentation: Augmentation | None = None) -> None:
        self.faces, self.warp, self.augmentation = faces, warp, augmentation

    def __len__(self) -> int:
        return len(self.faces)

    def __getitem__(self, index: int) -> dict[str, Any]:
        face = self.faces[index]
        photo = np.asarray(read_rgb(face.photo, upright=True), dtype=np.float32)
        labels = None if face.label_map is None else read_labels(face.label_map, *photo.shape[:2])
        alignment = self.warp.align(face.points)
        if self.augmentation is not None:
            alignment = self.augmentation.jitter(alignment, self.warp.size)
        points = self.warp.photo_points(alignment)
        image = sample(photo, points) / 255
        if self.augmentation is not None and labels is not None:
            return {"images": self.augmentation.degrade(image), "warped_labels": sample(labels, points, nearest=True)}
        return {
            "images": image,
            "labels": None if labels is None else torch.from_numpy(labels),
            "names": face.name,
            "photos": face.photo,
            "shapes": photo.shape[:2],
            "alignments": alignment,
        }


class LaPaData(RecipeData):
    def __init__(self, *, augmentation: Augmentation, size: int = 512, warp_factor: float = 0.8, **common: Any) -> None:
        super().__init__(**common)
        if size < 2 or not 0 < warp_factor <= 1:
            raise InputError("data.size must be at least 2, and data.warp_factor above 0 and at most 1")
        self.augmentation, self.warp = augmentation, TanhWarp(size, warp_factor)

    def write_demo(self, root: Path) -> None:
        write_faces(root)

    def dataset(self, split: str) -> WarpedFaces:
        if split == "predict":
            return WarpedFaces(unlabelled_faces(self.predict_path or self.root / "test" / "images"), self.warp)
        faces = labelled_faces(self.root / split)
        return WarpedFaces(faces, self.warp, self.augmentation if split == "train" else None)

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        """Photos differ in size, so what belongs to them stays in lists."""
        columns = {key: [item[key] for item in samples] for key in samples[0]}
        return {key: default_collate(column) if key in STACKED else column for key, column in columns.items()}

    def arrange(self, dataset: Any, rank: int, ranks: int, generator: np.random.Generator) -> Sequence[np.ndarray]:
        """Every batch is full: the epoch's last is filled with repeats, as in the published runs."""
        together = ranks * self.batch_size
        steps = len(dataset) // together if self.drop_last else -(-len(dataset) // together)
        return list(np.resize(generator.permutation(len(dataset)), (steps, ranks, self.batch_size))[:, rank])

    def dummy_batch(self) -> dict[str, Any]:
        shape = (self.batch_size, self.warp.size, self.warp.size)
        return {"images": torch.rand(*shape, 3), "warped_labels": torch.randint(len(CLASSES), shape, dtype=torch.uint8)}
