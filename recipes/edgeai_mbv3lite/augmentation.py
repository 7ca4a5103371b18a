"""The published training augmentation."""

from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image
from torch import Tensor
from torchvision import transforms


@dataclass(frozen=True)
class Augmentation:
    auto_augment: bool = True
    erasing: float = 0.2
    min_area: float = 0.2

    def crop(self, size: int) -> transforms.RandomResizedCrop:
        return transforms.RandomResizedCrop(size, scale=(self.min_area, 1.0))

    def for_pictures(self, size: int) -> Callable[[Image.Image], Image.Image]:
        steps = [self.crop(size), transforms.RandomHorizontalFlip()]
        return transforms.Compose([*steps, transforms.AutoAugment()] if self.auto_augment else steps)

    def erase(self, images: Tensor) -> None:
        if self.erasing:
            erase_one = transforms.RandomErasing(self.erasing, inplace=True)
            for image in images:
                erase_one(image)
