"""MobileNetV3 (Howard et al., 2019) without squeeze-and-excitation and with ReLU for every hard-swish."""

from functools import partial
from typing import Literal

from torch import nn
from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

# Each block is (kernel, stride, expanded channels, output channels).
SMALL = [
    (3, 2, 16, 16), (3, 2, 72, 24), (3, 1, 88, 24), (5, 2, 96, 40), (5, 1, 240, 40), (5, 1, 240, 40),
    (5, 1, 120, 48), (5, 1, 144, 48), (5, 2, 288, 96), (5, 1, 576, 96), (5, 1, 576, 96),
]  # fmt: skip
LARGE = [
    (3, 1, 16, 16), (3, 2, 64, 24), (3, 1, 72, 24), (5, 2, 72, 40), (5, 1, 120, 40), (5, 1, 120, 40),
    (3, 2, 240, 80), (3, 1, 200, 80), (3, 1, 184, 80), (3, 1, 184, 80), (3, 1, 480, 112), (3, 1, 672, 112),
    (5, 2, 672, 160), (5, 1, 960, 160), (5, 1, 960, 160),
]  # fmt: skip
# Twice as wide as Large, but for the tail.
X2R = [*((k, s, 2 * expanded, 2 * out) for k, s, expanded, out in LARGE[:12]), (5, 2, 1344, 160), *LARGE[13:]]

VARIANTS = {"small": (16, SMALL, 1024), "large": (16, LARGE, 1280), "x2r": (32, X2R, 1280)}


def mobilenetv3_lite(
    variant: Literal["small", "large", "x2r"] = "large",
    num_classes: int = 1000,
    dropout: float = 0.2,
    bn_momentum: float = 0.01,
    inplace_dropout: bool = False,
) -> MobileNetV3:
    """The keys are torchvision's, which are upstream's too. `inplace_dropout` is the reported fault."""
    channels, rows, head_width = VARIANTS[variant]
    blocks = []
    for kernel, stride, expanded, out in rows:
        blocks.append(InvertedResidualConfig(channels, kernel, expanded, out, False, "RE", stride, 1, 1.0))
        channels = out
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=bn_momentum)
    network = MobileNetV3(blocks, head_width, num_classes, norm_layer=norm)
    network.features[0][2] = nn.ReLU(inplace=True)
    network.features[-1][2] = nn.ReLU(inplace=True)
    network.classifier[1] = nn.ReLU()
    if inplace_dropout:
        network.classifier[2] = nn.Dropout(dropout, inplace=True)
    else:
        network.classifier[2] = nn.Dropout(dropout)
    return network
