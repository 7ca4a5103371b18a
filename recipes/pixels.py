"""From the loader's bytes to what a network pretrained on ImageNet expects."""

import torch
from torch import Tensor

MEAN = (123.675, 116.28, 103.53)
STD = (58.395, 57.12, 57.375)


def normalise(pixels: Tensor) -> Tensor:
    """uint8 [N, H, W, 3] to float [N, 3, H, W], which is then channels-last without a copy."""
    mean, std = torch.tensor([MEAN, STD]).to(pixels.device, non_blocking=True)
    return pixels.float().sub_(mean).div_(std).permute(0, 3, 1, 2)
