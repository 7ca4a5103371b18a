"""RoI features. A RoI is a row (image, x1, y1, x2, y2)."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from .boxes import widened
from .pyramid import STRIDES
from .structures import STUFF_STRIDE

BOX_GRID, MASK_GRID = 7, 14
FINEST_SIDE = 56  # a RoI under twice this side is pooled from P2


def as_rois(boxes: Tensor) -> Tensor:
    """[N, K, 4] to [N * K, 5]."""
    images = torch.arange(boxes.shape[0], dtype=boxes.dtype, device=boxes.device)
    return torch.cat([images[:, None, None].expand(-1, boxes.shape[1], 1), boxes], -1).flatten(0, 1)


def align(maps: Tensor, rois: Tensor, grid: int, stride: int = 1) -> Tensor:
    return roi_align(maps, rois, grid, 1 / stride, sampling_ratio=0, aligned=True)


class Pooler:
    """Pools each RoI from the pyramid level that suits its size, and adds the semantic embedding under it."""

    def __init__(self, levels: Sequence[Tensor], embedding: Tensor | None) -> None:
        # RoIAlign wants contiguous fp32, and would convert each map again in each of the cascade's six calls.
        self.levels = [widened(level).contiguous() for level in levels[:4]]
        self.embedding = None if embedding is None else widened(embedding).contiguous()

    def __call__(self, rois: Tensor, grid: int) -> Tensor:
        sides = ((rois[:, 3] - rois[:, 1]) * (rois[:, 4] - rois[:, 2])).sqrt()
        homes = (sides / FINEST_SIDE + 1e-6).log2().floor().clamp(0, len(self.levels) - 1)
        members = [(homes == number).nonzero()[:, 0] for number in range(len(self.levels))]
        pooled = rois.new_zeros(rois.shape[0], self.levels[0].shape[1], grid, grid)
        for level, stride, rows in zip(self.levels, STRIDES, members):
            # An empty level would cost a map of zeros in the backward pass.
            if torch.compiler.is_exporting() or len(rows):
                pooled[rows] = align(level, rois[rows], grid, stride)
        if self.embedding is not None:
            context = align(self.embedding, rois, MASK_GRID, STUFF_STRIDE)
            pooled += context if grid == MASK_GRID else F.avg_pool2d(context, MASK_GRID // grid)
        return pooled
