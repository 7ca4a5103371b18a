"""What passes between the loader, the network and the metric.

Boxes are continuous (x1, y1, x2, y2). Each image's boxes are padded to one count, and `valid` marks the real ones.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..pixels import normalise

STUFF_CLASSES = 183
STUFF_STRIDE = 8
UNLABELLED = 255


class View(NamedTuple):
    """A batch of images at one scale."""

    pixels: Tensor  # [N, H, W, 3] uint8, padded below and to the right to a multiple of 32
    sizes: Tensor  # [N, 2] float: width and height before padding
    scales: Tensor  # [N, 2] float: `sizes` over the original width and height
    flipped: bool = False

    def normalised(self) -> Tensor:
        """[N, 3, H, W] in channels-last order, and zero in the padding."""
        device = self.pixels.device
        rows = torch.arange(self.pixels.shape[1], device=device) < self.sizes[:, 1:]
        columns = torch.arange(self.pixels.shape[2], device=device) < self.sizes[:, :1]
        inside = rows[:, None, :, None] & columns[:, None, None, :]
        return normalise(self.pixels).mul_(inside).to(self.sizes.dtype)

    def from_original(self, boxes: Tensor) -> Tensor:
        return self._mirror(boxes * self.scales.repeat(1, 2)[:, None])

    def to_original(self, boxes: Tensor) -> Tensor:
        return self._mirror(boxes) / self.scales.repeat(1, 2)[:, None]

    def _mirror(self, boxes: Tensor) -> Tensor:
        if not self.flipped:
            return boxes
        left, top, right, bottom = boxes.unbind(-1)
        return torch.stack([self.sizes[:, :1] - right, top, self.sizes[:, :1] - left, bottom], -1)


class Truths(NamedTuple):
    boxes: Tensor  # [N, G, 4], with G at least 1
    labels: Tensor  # [N, G]
    valid: Tensor  # [N, G]
    masks: Tensor  # [valid.sum(), H, W] uint8
    stuff: Tensor | None  # [N, H / 8, W / 8] uint8


class TrainingBatch(NamedTuple):
    view: View
    truths: Truths


class EvaluationBatch(NamedTuple):
    views: list[View]  # several with test-time augmentation
    images: list[dict[str, Any]]  # COCO's records, each with its `path` and its `annotations`


class Proposals(NamedTuple):
    boxes: Tensor  # [N, K, 4]
    valid: Tensor  # [N, K]


class Detections(NamedTuple):
    """Best first. A slot with a score of zero is empty."""

    boxes: Tensor  # [N, D, 4], in the original image
    scores: Tensor  # [N, D]
    labels: Tensor  # [N, D]
    masks: Tensor  # [N, D, 28, 28]: probabilities on a grid that spans the box
