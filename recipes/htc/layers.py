"""Small parts that the heads share. Submodule names throughout this recipe are those of upstream's checkpoints."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from torch import Tensor, nn

Layer = TypeVar("Layer", nn.Conv2d, nn.ConvTranspose2d, nn.Linear)

kaiming = partial(nn.init.kaiming_normal_, mode="fan_out", nonlinearity="relu")
xavier = nn.init.xavier_uniform_


def normal(std: float) -> Callable[[Tensor], Tensor]:
    return partial(nn.init.normal_, std=std)


def initialised(layer: Layer, scheme: Callable[[Tensor], Tensor]) -> Layer:
    scheme(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def conv_relu(width: int, kernel: int, *, norm: bool = False, inplace: bool = True) -> nn.Sequential:
    conv = initialised(nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=not norm), kaiming)
    return nn.Sequential(
        OrderedDict(conv=conv, **({"bn": nn.BatchNorm2d(width)} if norm else {}), relu=nn.ReLU(inplace))
    )


def conv_stack(width: int, depth: int, *, norm: bool = False) -> nn.Sequential:
    return nn.Sequential(*(conv_relu(width, 3, norm=norm) for _ in range(depth)))
