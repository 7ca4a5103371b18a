"""RESA's decoder and the two existence heads. Attribute names are the keys of upstream's checkpoints."""

from functools import partial
from itertools import pairwise

from torch import Tensor, nn
from torch.nn import functional as F

from .lanes import SLOTS

CLASSES = 1 + SLOTS
BatchNorm = partial(nn.BatchNorm2d, eps=1e-3)


class FactorisedResidual(nn.Module):
    """ERFNet's non-bottleneck-1D block."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv3x1_1 = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0))
        self.conv1x3_1 = nn.Conv2d(channels, channels, (1, 3), padding=(0, 1))
        self.bn1 = BatchNorm(channels)
        self.conv3x1_2 = nn.Conv2d(channels, channels, (3, 1), padding=(1, 0))
        self.conv1x3_2 = nn.Conv2d(channels, channels, (1, 3), padding=(0, 1))
        self.bn2 = BatchNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn1(self.conv1x3_1(self.conv3x1_1(x).relu_())).relu_()
        y = self.bn2(self.conv1x3_2(self.conv3x1_2(y).relu_()))
        return (x + y).relu_()


class BilateralUpsampler(nn.Module):
    """Doubles the size: a learned branch for detail, plus an interpolated one."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1)
        self.bn = BatchNorm(out_channels)
        self.follows = nn.Sequential(FactorisedResidual(out_channels), FactorisedResidual(out_channels))
        self.interpolate_conv = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.interpolate_bn = BatchNorm(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.follows(self.bn(self.conv(x)).relu_())
        coarse = self.interpolate_bn(self.interpolate_conv(x)).relu_()
        return fine + F.interpolate(coarse, scale_factor=2, mode="bilinear", align_corners=True)


class BilateralDecoder(nn.Module):
    """[N, C, H / 8, W / 8] to logits [N, 5, H, W]."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        widths = [channels // 2**stage for stage in range(4)]
        self.layers = nn.Sequential(*(BilateralUpsampler(*pair) for pair in pairwise(widths)))
        self.output_proj = nn.Conv2d(widths[-1], CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.output_proj(self.layers(x))


class Existence(nn.Module):
    """Class logits [N, 5, h, w] to one logit for each lane slot. Its first layer ties a network to one input size."""

    def __init__(self, map_size: tuple[int, int]) -> None:
        super().__init__()
        self.linear1 = nn.Linear(CLASSES * (map_size[0] // 2) * (map_size[1] // 2), 128)
        self.linear2 = nn.Linear(128, SLOTS)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(F.relu(self.linear1(F.avg_pool2d(x.softmax(1), 2).flatten(1))))


class ExistenceFromFeatures(Existence):
    """The same, behind a small classifier of its own."""

    def __init__(self, channels: int, map_size: tuple[int, int]) -> None:
        super().__init__(map_size)
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 32, 3, padding=4, dilation=4, bias=False), BatchNorm(32), nn.ReLU(inplace=True)
        )
        self.layers_final = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(32, CLASSES, 1))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.layers_final(self.layers(x)))
