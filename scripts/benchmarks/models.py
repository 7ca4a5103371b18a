"""The classifiers on which the guards' cost is measured."""

from collections.abc import Callable
from typing import NamedTuple

import timm
import torch
import torchvision
from safetrain.recipes.edgeai_mbv3lite.network import mobilenetv3_lite
from torch import Tensor, nn


class Workload(NamedTuple):
    build: Callable[[], nn.Module]
    shape: tuple[int, ...]

    def batch(self, device: str = "cpu") -> tuple[Tensor, Tensor]:
        return torch.randn(self.shape, device=device), torch.arange(self.shape[0], device=device) % 10


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(64, 256, 2, batch_first=True), nn.Linear(256, 10)

    def forward(self, sequences: Tensor) -> Tensor:
        return self.head(self.lstm(sequences)[0][:, -1])


def perceptron(width: int, depth: int) -> nn.Module:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(width, 10))


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)


WORKLOADS = {
    "MobileNetV3, 2 at 64 px": Workload(torchvision.models.mobilenet_v3_large, (2, 3, 64, 64)),
    "MobileNetV3, 16 at 128 px": Workload(torchvision.models.mobilenet_v3_large, (16, 3, 128, 128)),
    "ResNet-18, 8 at 64 px": Workload(torchvision.models.resnet18, (8, 3, 64, 64)),
    "ResNet-50, 8 at 224 px": Workload(torchvision.models.resnet50, (8, 3, 224, 224)),
    "ViT-Tiny, 4 at 96 px": Workload(lambda: timm.create_model("vit_tiny_patch16_224", img_size=96), (4, 3, 96, 96)),
    "LSTM, 16 of 50 tokens": Workload(Recurrent, (16, 50, 64)),
    "perceptron, 32 by 128": Workload(lambda: perceptron(128, 4), (32, 128)),
}


def lite(faulty: bool, shape: tuple[int, ...]) -> Workload:
    return Workload(lambda: mobilenetv3_lite(inplace_dropout=faulty), shape)
