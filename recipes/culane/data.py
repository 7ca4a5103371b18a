"""CULane as downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from safetrain.data import RecipeData

from ..pixels import normalise
from .demo import write_roads
from .frames import Frames, ScoredFrames, TrainingFrames
from .lanes import SLOTS
from .lists import split_frames


class CULaneData(RecipeData):
    """A batch reaches the task as normalised `images` [N, 3, H, W], and with them:

    in training, `masks` (uint8 [N, H, W]) and `existence` [N, 4]; otherwise lists of `names` and `sources`, and for
    scoring, of `lanes` and `categories`.
    """

    def __init__(self, *, image_size: Sequence[int] = (288, 800), rotation: float = 3.0, **common: Any) -> None:
        super().__init__(**common)
        self.image_size, self.rotation = tuple(image_size), rotation

    def write_demo(self, root: Path) -> None:
        write_roads(root)

    def dataset(self, split: str) -> Frames:
        size = self.image_size[1], self.image_size[0]
        if split == "train":
            return TrainingFrames(self.root, size, self.rotation)
        if split != "predict":
            return ScoredFrames(self.root, split, size)
        if self.predict_path is not None:
            return Frames.at(self.predict_path, size)
        return Frames(self.root, split_frames(self.root, "test"), size)

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, Any]:
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {
            key: default_collate(items) if isinstance(items[0], Tensor) else items for key, items in columns.items()
        }

    def dummy_batch(self) -> dict[str, Tensor]:
        shape = (self.batch_size, *self.image_size)
        return {
            "images": torch.randint(256, (*shape, 3), dtype=torch.uint8),
            "masks": torch.randint(1 + SLOTS, shape, dtype=torch.uint8),
            "existence": torch.ones(self.batch_size, SLOTS),
        }

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        return {**batch, "images": normalise(batch["images"])}
