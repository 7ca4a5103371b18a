"""The two message-passing blocks: RESA (Zheng et al., 2021) and SCNN (Pan et al., 2018).

With `overwrite`, each block adds its messages into its input, as the code behind the report did. The input is the
output of a ReLU, which backward needs.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ROWS, COLUMNS = 2, 3
KERNEL = 9


def _message_conv(channels: int, axis: int, bias: bool) -> nn.Conv2d:
    """A convolution that lies across the `axis` along which its messages travel."""
    kernel = (1, KERNEL) if axis == ROWS else (KERNEL, 1)
    conv = nn.Conv2d(channels, channels, kernel, padding=(kernel[0] // 2, kernel[1] // 2), bias=bias)
    bound = math.sqrt(2 / (channels * KERNEL * 5))
    nn.init.uniform_(conv.weight, -bound, bound)
    return conv


def _read_ahead(features: Tensor, shift: int, axis: int) -> Tensor:
    """Position i of the result holds position i + shift, wrapping round. `torch.roll` would lose channels-last."""
    cut = shift % features.shape[axis]
    head, tail = features.split([cut, features.shape[axis] - cut], axis)
    return torch.cat([tail, head], axis)


class RESA(nn.Module):
    """Every position gathers from ever more distant ones, all at once, in each of four directions."""

    def __init__(self, channels: int, iterations: int = 5, alpha: float = 2.0, overwrite: bool = False) -> None:
        super().__init__()
        self.iterations, self.alpha, self.overwrite = iterations, alpha, overwrite
        self.conv_d, self.conv_u, self.conv_r, self.conv_l = (
            nn.ModuleList(_message_conv(channels, axis, bias=False) for _ in range(iterations))
            for axis in (ROWS, ROWS, COLUMNS, COLUMNS)
        )

    def forward(self, features: Tensor) -> Tensor:
        passes = (self.conv_d, ROWS, 1), (self.conv_u, ROWS, -1), (self.conv_r, COLUMNS, 1), (self.conv_l, COLUMNS, -1)
        for convs, axis, sign in passes:
            for step, conv in enumerate(convs):
                shift = features.shape[axis] // 2 ** (self.iterations - step)
                message = F.relu(conv(_read_ahead(features, sign * shift, axis)))
                if self.overwrite:
                    features.add_(message, alpha=self.alpha)
                else:
                    features = features.add(message, alpha=self.alpha)
        return features


class SCNN(nn.Module):
    """Each row, then each column, gathers from the neighbour that was updated just before it."""

    def __init__(self, channels: int, overwrite: bool = False) -> None:
        super().__init__()
        self.overwrite = overwrite
        self.conv_d, self.conv_u, self.conv_r, self.conv_l = (
            _message_conv(channels, axis, bias=True) for axis in (ROWS, ROWS, COLUMNS, COLUMNS)
        )

    def forward(self, features: Tensor) -> Tensor:
        for axis, onward, back in (ROWS, self.conv_d, self.conv_u), (COLUMNS, self.conv_r, self.conv_l):
            size = features.shape[axis]
            # The way back stops short of index 0. The published checkpoints were trained so.
            updates = [(onward, index, index - 1) for index in range(1, size)]
            updates += [(back, index, index + 1) for index in range(size - 2, 0, -1)]
            if self.overwrite:
                for conv, target, source in updates:
                    message = F.relu(conv(features.narrow(axis, source, 1)))
                    features.narrow(axis, target, 1).add_(message)
            else:
                # One split, not an index for each slice, whose backward would fill a whole map each time.
                slices = list(features.split(1, axis))
                for conv, target, source in updates:
                    slices[target] = slices[target] + F.relu(conv(slices[source]))
                features = torch.cat(slices, axis)
        return features
