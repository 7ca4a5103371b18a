"""RESA and SCNN on a dilated ResNet, with the keys of pytorch-auto-drive's checkpoints.

Each maps images [N, 3, H, W] to class logits (background, then four lane slots) and existence logits [N, 4].
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

from safetrain import InputError

from .heads import CLASSES, BilateralDecoder, Existence, ExistenceFromFeatures
from .passing import RESA, SCNN

STRIDE = 8


def dilated_resnet(depths: Sequence[int], width: int) -> nn.Sequential:
    """torchvision's ResNet, whose own class has a fixed width. From the third stage, dilation replaces stride."""
    parts: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, width, 7, stride=2, padding=3, bias=False),
        bn1=nn.BatchNorm2d(width),
        relu=nn.ReLU(inplace=True),
        maxpool=nn.MaxPool2d(3, stride=2, padding=1),
    )
    channels, dilation = width, 1
    for stage, depth in enumerate(depths):
        planes, stride = width * 2**stage, 2 if stage == 1 else 1
        shortcut = nn.Sequential(nn.Conv2d(channels, 4 * planes, 1, stride, bias=False), nn.BatchNorm2d(4 * planes))
        first = Bottleneck(channels, planes, stride, shortcut, dilation=dilation)
        channels, dilation = 4 * planes, 2 ** max(0, stage - 1)
        others = (Bottleneck(channels, planes, dilation=dilation) for _ in range(depth - 1))
        parts[f"layer{stage + 1}"] = nn.Sequential(first, *others)
    backbone = nn.Sequential(parts)
    for module in backbone.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return backbone


class Reducer(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn1(self.conv1(x)))


class LaneNetwork(nn.Module):
    """What comes before message passing. `depths` counts the blocks of each ResNet stage, and `width` is the stem's."""

    def __init__(
        self, *, depths: Sequence[int], width: int = 64, channels: int = 128, input_size: Sequence[int] = (288, 800)
    ) -> None:
        super().__init__()
        if len(input_size) != 2 or any(side < 2 * STRIDE or side % STRIDE for side in input_size):
            raise InputError(f"data.image_size is {input_size}; give [height, width], multiples of {STRIDE} from 16")
        if len(depths) < 2 or min(depths) < 1 or width < 1 or channels < STRIDE:
            raise InputError(
                "model.depths needs two or more positive stages, model.width 1 and model.channels 8 or more"
            )
        self.channels, self.map_size = channels, (input_size[0] // STRIDE, input_size[1] // STRIDE)
        self.backbone = dilated_resnet(depths, width)
        self.channel_reducer = Reducer(width * 2 ** (len(depths) + 1), channels)


class RESANetwork(LaneNetwork):
    """Its class logits are [N, 5, H, W]."""

    def __init__(
        self, *, iterations: int = 5, alpha: float = 2.0, inplace_messages: bool = False, **trunk: Any
    ) -> None:
        super().__init__(**trunk)
        self.spatial_conv = RESA(self.channels, iterations, alpha, overwrite=inplace_messages)
        self.decoder = BilateralDecoder(self.channels)
        self.lane_classifier = ExistenceFromFeatures(self.channels, self.map_size)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.spatial_conv(self.channel_reducer(self.backbone(images)))
        return self.decoder(features), self.lane_classifier(features)


class SCNNNetwork(LaneNetwork):
    """Its class logits are [N, 5, H / 8, W / 8]."""

    def __init__(self, *, inplace_messages: bool = False, **trunk: Any) -> None:
        super().__init__(**trunk)
        self.scnn_layer = SCNN(self.channels, overwrite=inplace_messages)
        self.classifier = nn.Sequential(
            nn.Sequential(OrderedDict(conv=nn.Conv2d(self.channels, CLASSES, 3, padding=1)))
        )
        self.lane_classifier = Existence(self.map_size)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(self.scnn_layer(self.channel_reducer(self.backbone(images))))
        return logits, self.lane_classifier(logits)
