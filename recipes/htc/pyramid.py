"""The feature pyramid (Lin et al., 2017)."""

from collections import OrderedDict
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from .layers import initialised, xavier

STRIDES = (4, 8, 16, 32, 64)


def _conv(inputs: int, outputs: int, kernel: int) -> nn.Sequential:
    return nn.Sequential(OrderedDict(conv=initialised(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), xavier)))


class Pyramid(nn.Module):
    def __init__(self, input_widths: Sequence[int], width: int) -> None:
        super().__init__()
        self.lateral_convs = nn.ModuleList(_conv(inputs, width, 1) for inputs in input_widths)
        self.fpn_convs = nn.ModuleList(_conv(width, width, 3) for _ in input_widths)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        """C2..C5 to P2..P6."""
        laterals = [conv(features) for conv, features in zip(self.lateral_convs, maps)]
        for finer in reversed(range(len(laterals) - 1)):
            # In place is safe here: a convolution's backward does not read its output.
            laterals[finer] += F.interpolate(laterals[finer + 1], laterals[finer].shape[2:])
        levels = [conv(lateral) for conv, lateral in zip(self.fpn_convs, laterals)]
        return [*levels, levels[-1][:, :, ::2, ::2]]
