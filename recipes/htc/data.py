"""COCO and COCO-Stuff, as downloaded."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from safetrain import InputError
from safetrain.data import RecipeData

from .annotations import Annotations
from .demo import write_shapes
from .samples import (
    EvaluationSet,
    Framing,
    Resized,
    TrainingSample,
    TrainingSet,
    UnlabelledSet,
    evaluation_batch,
    training_batch,
)
from .structures import STUFF_STRIDE, EvaluationBatch, TrainingBatch


def _sides(setting: str, values: Sequence[int]) -> tuple[int, int]:
    if len(values) != 2 or min(values) < 1:
        raise InputError(f"data.{setting} takes two positive numbers, not {list(values)}")
    return values[0], values[1]


class CocoData(RecipeData):
    """A size is (long side, short side), and an image is made as large as fits both. Paths are relative to `root`.

    COCO's test labels are not public, so `test` and `predict` read the validation set too.
    """

    def __init__(
        self,
        *,
        train_long_side: int = 1333,
        train_short_sides: Sequence[int] = (800, 800),
        test_size: Sequence[int] = (1333, 800),
        test_augmentation: bool = False,
        augmentation_sizes: Sequence[Sequence[int]] = ((1600, 1000), (1600, 1400), (1800, 1200), (1800, 1600)),
        stuff_maps: bool = True,
        train_annotations: str = "annotations/instances_train2017.json",
        train_images: str = "train2017",
        val_annotations: str = "annotations/instances_val2017.json",
        val_images: str = "val2017",
        **common: Any,
    ) -> None:
        super().__init__(**common)
        lowest, highest = _sides("train_short_sides", train_short_sides)
        if not lowest <= highest <= train_long_side:
            raise InputError("data.train_short_sides must be [lowest, highest], neither above data.train_long_side")
        self.long_side, self.short_sides, self.stuff_maps = train_long_side, range(lowest, highest + 1), stuff_maps
        self.framings: list[Framing] = [(*_sides("test_size", test_size), False)]
        if test_augmentation:
            sizes = [_sides("augmentation_sizes", size) for size in augmentation_sizes or [()]]
            self.framings = [(*size, flipped) for size in sizes for flipped in (False, True)]
        self.files = {"train": train_annotations, "val": val_annotations}
        self.train_images, self.val_images = train_images, val_images
        self._annotations: dict[str, Annotations] = {}

    def annotations(self, split: str) -> Annotations:
        if split not in self._annotations:
            self._annotations[split] = Annotations(self.root / self.files[split])
        return self._annotations[split]

    def write_demo(self, root: Path) -> None:
        write_shapes(root)

    def dataset(self, split: str) -> Dataset:
        if split == "train":
            folder = self.root / self.train_images
            stuff_folder = self.root / "stuffthingmaps" / folder.name if self.stuff_maps else None
            return TrainingSet(self.annotations(split), folder, stuff_folder, self.long_side, self.short_sides)
        if split == "predict" and self.predict_path is not None:
            return UnlabelledSet(self.predict_path, self.framings)
        annotations = self.annotations("val")
        if split != "predict" and not annotations.counts.any():
            raise InputError(f"{annotations.path} has no annotations to score against; `predict` needs none")
        return EvaluationSet(annotations, self.root / self.val_images, self.framings)

    @staticmethod
    def collate(samples: list[Any]) -> TrainingBatch | EvaluationBatch:
        return training_batch(samples) if isinstance(samples[0], TrainingSample) else evaluation_batch(samples)

    def arrange(self, dataset: Any, rank: int, ranks: int, generator: np.random.Generator) -> Sequence[np.ndarray]:
        """A step's images are all landscape or all not, which saves padding. Each group repeats some to fill a step."""
        steps = []
        for group in (dataset.landscape, ~dataset.landscape):
            order = generator.permutation(np.flatnonzero(group))
            count = -(-len(order) // (ranks * self.batch_size))
            steps.append(np.resize(order, (count, ranks, self.batch_size)))
        return list(generator.permutation(np.concatenate(steps))[:, rank])

    def dummy_batch(self) -> TrainingBatch:
        """4:3 noise at the smallest training size, with a small and a large object."""
        height = self.short_sides[0]
        width = min(self.long_side, height * 4 // 3)
        boxes = np.array([[0.1, 0.1, 0.3, 0.4], [0.3, 0.2, 0.9, 0.9]]) * (width, height, width, height)
        masks = [np.zeros((height, width), np.uint8) for _ in boxes]
        for mask, (left, top, right, bottom) in zip(masks, boxes.astype(int)):
            mask[top:bottom, left:right] = 1
        stuff = masks[1][::STUFF_STRIDE, ::STUFF_STRIDE] if self.stuff_maps else None
        noise = np.random.default_rng(self.seed).integers(256, size=(self.batch_size, height, width, 3), dtype=np.uint8)
        images = (Resized(pixels, (1.0, 1.0), False) for pixels in noise)
        return training_batch([TrainingSample(image, boxes, np.zeros(2), masks, stuff) for image in images])
