"""ImageNet as Cream's search and retraining see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from timm.data import RandomResizedCropAndInterpolation, rand_augment_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torchvision import transforms

from safetrain import InputError

from ..imagenet.data import ImageNetData
from ..pixels import MEAN
from .architectures import Architecture
from .space import SearchSpace

CROP_SHARE = 0.875


@dataclass(frozen=True)
class Augmentation:
    """`rand_augment`, a timm policy such as `rand-m9-mstd0.5`, takes the place of colour jitter."""

    rand_augment: str | None = None
    colour_jitter: float = 0.4
    erasing: float = 0.2
    min_area: float = 0.08

    def for_pictures(self, size: int) -> Callable[[Image.Image], Image.Image]:
        crop = RandomResizedCropAndInterpolation(size, scale=(self.min_area, 1.0), interpolation="random")
        if self.rand_augment is None:
            colour = transforms.ColorJitter(self.colour_jitter, self.colour_jitter, self.colour_jitter)
        else:
            settings = {"translate_const": int(0.45 * size), "img_mean": tuple(map(round, MEAN))}
            colour = rand_augment_transform(self.rand_augment, settings)
        return transforms.Compose([crop, transforms.RandomHorizontalFlip(), colour])

    def erase(self, images: Tensor) -> None:
        RandomErasing(self.erasing, mode="pixel", device=images.device)(images)


class CreamData(ImageNetData):
    """Pictures have the resolution of `sized_for`, unless `image_size` gives another."""

    def __init__(
        self,
        *,
        sized_for: Architecture | SearchSpace,
        image_size: int | None = None,
        eval_resize: int | None = None,
        **common: Any,
    ) -> None:
        size = image_size or sized_for.resolution
        super().__init__(image_size=size, eval_resize=eval_resize or int(size / CROP_SHARE), **common)


class SearchData(CreamData):
    """Keeps one training image in `hold_out_every` from the supernet, to judge its teachers by.

    Each training batch ends with `held_out_per_batch` of those, on top of its `batch_size`.
    """

    def __init__(self, *, hold_out_every: int = 100, held_out_per_batch: int = 4, **common: Any) -> None:
        super().__init__(**common)
        if min(hold_out_every, held_out_per_batch) < 2:
            raise InputError("data.hold_out_every and data.held_out_per_batch must each be at least 2")
        self.hold_out_every, self.held_out_per_batch = hold_out_every, held_out_per_batch

    def arrange(self, dataset: Any, rank: int, ranks: int, generator: np.random.Generator) -> Sequence[np.ndarray]:
        held_out = np.arange(0, len(dataset), self.hold_out_every)  # the images are in class order, so this is even
        trained_on = np.delete(np.arange(len(dataset)), held_out)
        batches = super().arrange(trained_on, rank, ranks, generator)
        extras = np.resize(generator.permutation(held_out), (len(batches), ranks, self.held_out_per_batch))
        return [np.concatenate([trained_on[batch], extra[rank]]) for batch, extra in zip(batches, extras)]

    def dummy_batch(self) -> dict[str, Any]:
        rows = [index % self.batch_size for index in range(self.batch_size + self.held_out_per_batch)]
        batch = super().dummy_batch()
        return {"images": batch["images"][rows], "labels": batch["labels"][rows], "names": ["dummy"] * len(rows)}

    def split(self, batch: dict[str, Any]) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """A training batch as (images, labels) to train on, and (images, labels) that are held out."""
        images, labels, cut = batch["images"], batch["labels"], -self.held_out_per_batch
        return (images[:cut], labels[:cut]), (images[cut:], labels[cut:])
