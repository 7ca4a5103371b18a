"""The blocks of Cream's networks. Attribute names are upstream's checkpoint keys."""

from torch import Tensor, nn
from torch.nn import functional as F

from .space import OPERATIONS, Slot, squeezed_width


def conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_reduce = nn.Conv2d(channels, squeezed_width(channels), 1)
        self.conv_expand = nn.Conv2d(squeezed_width(channels), channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        excitation = self.conv_expand(F.relu(self.conv_reduce(x.mean((2, 3), keepdim=True))))
        return x * (F.relu6(excitation + 3) / 6)  # F.hardsigmoid has no second derivative


class Separable(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = conv(channels, channels, 3, groups=channels), nn.BatchNorm2d(channels)
        self.se = SqueezeExcite(channels)
        self.conv_pw, self.bn2 = conv(channels, channels), nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.bn2(self.conv_pw(self.se(F.silu(self.bn1(self.conv_dw(x))))))


class InvertedResidual(nn.Module):
    def __init__(self, slot: Slot, operation: int) -> None:
        super().__init__()
        kernel, expansion = OPERATIONS[operation]
        middle = slot.inputs * expansion
        self.conv_pw, self.bn1 = conv(slot.inputs, middle), nn.BatchNorm2d(middle)
        self.conv_dw, self.bn2 = conv(middle, middle, kernel, slot.stride, groups=middle), nn.BatchNorm2d(middle)
        self.se = SqueezeExcite(middle)
        self.conv_pwl, self.bn3 = conv(middle, slot.outputs), nn.BatchNorm2d(slot.outputs)
        self.residual = slot.stride == 1 and slot.inputs == slot.outputs

    def forward(self, x: Tensor) -> Tensor:
        y = F.silu(self.bn1(self.conv_pw(x)))
        y = self.se(F.silu(self.bn2(self.conv_dw(y))))
        y = self.bn3(self.conv_pwl(y))
        return x + y if self.residual else y


class Pointwise(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv, self.bn1 = conv(inputs, outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.bn1(self.conv(x)))
