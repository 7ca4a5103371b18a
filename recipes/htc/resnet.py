"""The ResNet backbone, under torchvision's names."""

from collections.abc import Mapping, Sequence
from typing import Self

from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import Bottleneck

from safetrain.weights import load_by_key


def _stage(inputs: int, width: int, depth: int, stride: int) -> nn.Sequential:
    shortcut = nn.Sequential(nn.Conv2d(inputs, 4 * width, 1, stride, bias=False), nn.BatchNorm2d(4 * width))
    return nn.Sequential(
        Bottleneck(inputs, width, stride, shortcut), *(Bottleneck(4 * width, width) for _ in range(depth - 1))
    )


class ResNet(nn.Module):
    """`frozen` fixes the stem, `layer1` and all BatchNorm statistics, which only suits pretrained weights."""

    def __init__(self, *, width: int = 64, depths: Sequence[int] = (3, 4, 6, 3), frozen: bool = True) -> None:
        super().__init__()
        self.frozen = frozen
        self.widths = [4 * width * 2**stage for stage in range(4)]
        self.conv1, self.bn1 = nn.Conv2d(3, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            _stage(inputs, outputs // 4, depth, stride)
            for inputs, outputs, depth, stride in zip([width, *self.widths], self.widths, depths, (1, 2, 2, 2))
        )
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
            elif isinstance(module, Bottleneck):
                nn.init.zeros_(module.bn3.weight)
        for part in (self.conv1, self.bn1, self.layer1):
            part.requires_grad_(not frozen)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            for module in self.modules():
                if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
                    module.eval()
        return self

    def load_classifier(self, state: Mapping[str, Tensor]) -> None:
        load_by_key(self, {key: value for key, value in state.items() if "fc" not in key.split(".")})

    def forward(self, images: Tensor) -> list[list[Tensor]]:
        """One set of maps, C2 to C5."""
        maps = [F.max_pool2d(self.bn1(self.conv1(images)).relu_(), 3, 2, 1)]
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4):
            maps.append(layer(maps[-1]))
        return [maps[1:]]
