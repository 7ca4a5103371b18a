"""ImageNet-style class folders. Images stay uint8 until they are on the device."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
from PIL import Image
from torch import Tensor
from torchvision import transforms

from safetrain.data import RecipeData

from ..pixels import normalise
from .demo import write_textures
from .folders import Images, labels_by_folder, split_folder


class TrainingAugmentation(Protocol):
    def for_pictures(self, size: int) -> Callable[[Image.Image], Image.Image]:
        """What runs in the loader's workers."""

    def erase(self, images: Tensor) -> None:
        """What runs on the device, in place, on the normalised [N, 3, H, W] batch."""


class ImageNetData(RecipeData):
    """A batch reaches the task as `images` (normalised, [N, 3, H, W]), `labels` and `names`."""

    def __init__(
        self,
        *,
        augmentation: TrainingAugmentation,
        image_size: int = 224,
        eval_resize: int = 256,
        interpolation: Literal["bilinear", "bicubic"] = "bilinear",
        class_index: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.augmentation, self.image_size, self.class_index = augmentation, image_size, class_index
        resize = transforms.Resize(eval_resize, transforms.InterpolationMode(interpolation))
        self.eval_transform = transforms.Compose([resize, transforms.CenterCrop(image_size)])

    @cached_property
    def label_of(self) -> dict[str, int]:
        return labels_by_folder(self.root, self.class_index)

    def write_demo(self, root: Path) -> None:
        write_textures(root, self.image_size)

    def dataset(self, split: str) -> Images:
        if split == "predict" and self.predict_path is not None:
            return Images.unlabelled(self.predict_path, self.eval_transform)
        transform = self.augmentation.for_pictures(self.image_size) if split == "train" else self.eval_transform
        return Images.labelled(split_folder(self.root, split), self.label_of, transform)

    def dummy_batch(self) -> dict[str, Any]:
        size = (self.batch_size, self.image_size, self.image_size, 3)
        images = torch.randint(256, size, dtype=torch.uint8)
        return {"images": images, "labels": torch.arange(self.batch_size) % 2, "names": ["dummy"] * self.batch_size}

    def on_after_batch_transfer(self, batch: dict[str, Any], dataloader_idx: int) -> dict[str, Any]:
        images = normalise(batch["images"])
        if self.trainer is not None and self.trainer.training:
            self.augmentation.erase(images)
        return {**batch, "images": images}
