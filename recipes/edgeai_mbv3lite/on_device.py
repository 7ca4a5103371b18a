"""The training augmentation on the training device. Workers only read files and draw each image's random numbers."""

import io
from collections import defaultdict
from collections.abc import Callable
from math import atan, degrees
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset
from torchvision import transforms
from torchvision.transforms.v2 import functional as F

from safetrain.data import read_rgb

from ..imagenet.folders import Images
from .augmentation import Augmentation


class Operation(NamedTuple):
    """One step of AutoAugment."""

    name: str
    magnitude: float


# Those that the ImageNet policy uses, each on uint8 [N, 3, H, W].
OPERATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "ShearX": lambda images, shear: F.affine(images, 0.0, [0, 0], 1.0, [degrees(atan(shear)), 0.0], center=[0, 0]),
    "Rotate": F.rotate,
    "Color": lambda images, change: F.adjust_saturation(images, 1 + change),
    "Contrast": lambda images, change: F.adjust_contrast(images, 1 + change),
    "Sharpness": lambda images, change: F.adjust_sharpness(images, 1 + change),
    "Posterize": lambda images, bits: F.posterize(images, int(bits)),
    "Solarize": F.solarize,
    "AutoContrast": lambda images, _: F.autocontrast(images),
    "Equalize": lambda images, _: F.equalize(images),
    "Invert": lambda images, _: F.invert(images),
}


class Plan(NamedTuple):
    path: str
    decoded_shape: tuple[int, ...] | None
    """Given if the bytes are pixels, [H, W, 3], and not a JPEG file."""
    crop: tuple[int, int, int, int]
    flip: bool
    operations: list[Operation]


def _plain_jpeg(path: str) -> tuple[bytes, Image.Image] | None:
    """A whole baseline colour JPEG, which every decoder reads alike. Pillow gets all else, and names a bad file."""
    try:
        content = Path(path).read_bytes()
        header = Image.open(io.BytesIO(content), formats=["JPEG"])
    except (OSError, Image.DecompressionBombError):
        return None
    is_plain = header.mode == "RGB" and "progressive" not in header.info and content.endswith(b"\xff\xd9")
    return (content, header) if is_plain else None


class PlannedImages(Dataset):
    """It draws the same numbers, in the same order, as `Augmentation.for_pictures`."""

    def __init__(self, images: Images, augmentation: Augmentation, size: int) -> None:
        self.images, self.augmentation = images, augmentation
        self._crop = augmentation.crop(size)
        self._policy = transforms.AutoAugment()
        self._magnitudes = self._policy._augmentation_space(10, (size, size))

    def __len__(self) -> int:
        return len(self.images)

    def _draw_operations(self) -> list[Operation]:
        choice, chances, signs = self._policy.get_params(len(self._policy.policies))
        operations = []
        for (name, probability, level), chance, sign in zip(self._policy.policies[choice], chances, signs):
            magnitudes, signed = self._magnitudes[name]
            if chance <= probability:
                magnitude = 0.0 if level is None else float(magnitudes[level])
                operations.append(Operation(name, -magnitude if signed and not sign else magnitude))
        return operations

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self.images.names[index]
        path, shape = self.images.path(name), None
        if (jpeg := _plain_jpeg(path)) is not None:
            content, picture = jpeg
        else:
            picture = read_rgb(path)
            content, shape = picture.tobytes(), (picture.height, picture.width, 3)
        crop = self._crop.get_params(picture, self._crop.scale, self._crop.ratio)
        flip = bool(torch.rand(1) < 0.5)
        plan = Plan(path, shape, crop, flip, self._draw_operations() if self.augmentation.auto_augment else [])
        return {"content": content, "plan": plan, "labels": int(self.images.labels[index]), "names": name}


def collate_plans(samples: list[dict[str, Any]]) -> dict[str, Any]:
    """All files in one tensor, since each tensor that a worker sends takes a file descriptor."""
    return {
        "content": torch.frombuffer(bytearray().join(sample["content"] for sample in samples), dtype=torch.uint8),
        "lengths": [len(sample["content"]) for sample in samples],
        "plans": [sample["plan"] for sample in samples],
        "labels": torch.tensor([sample["labels"] for sample in samples]),
        "names": [sample["names"] for sample in samples],
    }


def _decode(contents: list[Tensor], plans: list[Plan], device: torch.device) -> list[Tensor]:
    """uint8 [3, H, W] for each image."""
    from torchvision.io import ImageReadMode, decode_jpeg

    jpegs = [content for content, plan in zip(contents, plans) if plan.decoded_shape is None]
    try:
        decoded = iter(decode_jpeg(jpegs, ImageReadMode.RGB, device) if jpegs else ())
    except RuntimeError as error:
        for plan in plans:
            read_rgb(plan.path)  # the batch's decoder does not say which file is damaged
        raise error
    return [
        next(decoded) if plan.decoded_shape is None else content.view(plan.decoded_shape).to(device).permute(2, 0, 1)
        for content, plan in zip(contents, plans)
    ]


def _apply(images: Tensor, sequences: list[list[Operation]]) -> None:
    """Images that drew the same operation at the same stage share one call."""
    for stage in range(max(map(len, sequences))):
        rows_by_operation = defaultdict(list)
        for row, operations in enumerate(sequences):
            if stage < len(operations):
                rows_by_operation[operations[stage]].append(row)
        for (name, magnitude), rows in rows_by_operation.items():
            index = torch.tensor(rows).to(images.device, non_blocking=True)
            images[index] = OPERATIONS[name](images[index], magnitude)


def carry_out(batch: dict[str, Any], size: int, device: torch.device) -> dict[str, Any]:
    """From `collate_plans` to the batch that the workers would have made, but with its images on the device."""
    plans: list[Plan] = batch["plans"]
    images = torch.empty(len(plans), size, size, 3, dtype=torch.uint8, device=device)
    pictures = _decode(batch["content"].split(batch["lengths"]), plans, device)
    for row, picture, plan in zip(images.permute(0, 3, 1, 2), pictures, plans):
        crop = F.resized_crop(picture, *plan.crop, [size, size], antialias=True)
        row.copy_(crop.flip(-1) if plan.flip else crop)
    _apply(images.permute(0, 3, 1, 2), [plan.operations for plan in plans])
    return {"images": images, "labels": batch["labels"], "names": batch["names"]}
