"""UPerNet's head (Xiao et al., 2018), with mmsegmentation's keys."""

from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

POOLED_SIZES = (1, 2, 3, 6)


def resize(features: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(features, tuple(size), mode="bilinear", align_corners=False)


def conv_of_resized(features: Tensor, weight: Tensor, side: int) -> Tensor:
    """`conv2d(resize(features, (side, side)), weight, padding=1)` for a square map and a 3x3 kernel.

    Resizing acts on positions and each of the kernel's taps on channels, so the two commute. Applying the taps first
    does the dear part at the small size, and never builds the resized map.
    """
    small = features.shape[-1]
    identity = torch.eye(small, dtype=features.dtype, device=features.device)
    padded = F.pad(resize(identity[None, None], (side, small))[0, 0], (0, 0, 1, 1))
    # [side, small * 3]: the share of each (small position, tap) in each output position, along either axis.
    spread = torch.stack([padded[tap : tap + side] for tap in range(3)], dim=2).flatten(1)

    taps = F.conv2d(features, weight.permute(2, 3, 0, 1).flatten(0, 2)[..., None, None])
    taps = taps.unflatten(1, (3, 3, -1)).permute(0, 4, 1, 5, 2, 3)  # [N, y, tap y, x, tap x, C]
    rows = spread @ taps.flatten(3, 4).flatten(1, 2)  # [N, small * 3, side, C]
    return (spread @ rows.flatten(2)).unflatten(2, (side, -1)).permute(0, 3, 1, 2)


class Unit(nn.Sequential):
    conv: nn.Conv2d
    bn: nn.Module
    relu: nn.ReLU

    def __init__(self, inputs: int, outputs: int, kernel: int, inplace_relu: bool = True) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
        super().__init__(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace_relu)))


class UPerHead(nn.Module):
    """Four square maps, finest first, to logits at the finest one's size. `inplace_sum` is the reported fault."""

    def __init__(self, inputs: int, width: int, classes: int, dropout: float, inplace_sum: bool) -> None:
        super().__init__()
        self.inplace_sum = inplace_sum
        self.psp_modules = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(size), Unit(inputs, width, 1)) for size in POOLED_SIZES
        )
        self.bottleneck = Unit(inputs + len(POOLED_SIZES) * width, width, 3)
        self.lateral_convs = nn.ModuleList(Unit(inputs, width, 1, inplace_relu=not inplace_sum) for _ in range(3))
        self.fpn_convs = nn.ModuleList(Unit(width, width, 3) for _ in range(3))
        self.fpn_bottleneck = Unit(4 * width, width, 3)
        self.dropout = nn.Dropout2d(dropout)
        self.conv_seg = nn.Conv2d(width, classes, 1)

    def forward(self, maps: list[Tensor]) -> Tensor:
        *finer, coarsest = maps
        pooled = [resize(branch(coarsest), coarsest.shape[2:]) for branch in self.psp_modules]
        laterals = [conv(features) for conv, features in zip(self.lateral_convs, finer)]
        laterals.append(self.bottleneck(torch.cat([coarsest, *pooled], dim=1)))
        for level in (2, 1, 0):
            above = resize(laterals[level + 1], laterals[level].shape[2:])
            if self.inplace_sum:
                laterals[level] += above
            else:
                laterals[level] = laterals[level] + above
        levels = [conv(lateral) for conv, lateral in zip(self.fpn_convs, laterals)]
        return self.conv_seg(self.dropout(self.merge([*levels, laterals[-1]])))

    def merge(self, levels: list[Tensor]) -> Tensor:
        """`fpn_bottleneck` of the levels resized and concatenated, which as written is over half the network's work."""
        unit = self.fpn_bottleneck
        weights = unit.conv.weight.chunk(len(levels), dim=1)
        merged = F.conv2d(levels[0], weights[0], padding=1)
        for level, weight in zip(levels[1:], weights[1:]):
            merged = merged + conv_of_resized(level, weight, merged.shape[-1])
        return unit.relu(unit.bn(merged))
