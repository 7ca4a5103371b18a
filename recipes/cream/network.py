"""The supernet and its children, from "Cream of the Crop" (Peng et al., NeurIPS 2020)."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from safetrain import InputError

from .architectures import Architecture
from .blocks import InvertedResidual, Pointwise, Separable, conv
from .space import HEAD_WIDTH, OPERATIONS, STAGES, STEM_WIDTH, TAIL_WIDTH, Operations, SearchSpace, slots


def _initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Conv2d):
        fan_out = module.kernel_size[0] ** 2 * module.out_channels // module.groups
        nn.init.normal_(module.weight, std=(2 / fan_out) ** 0.5)
    elif isinstance(module, nn.Linear):
        nn.init.uniform_(module.weight, -(module.out_features**-0.5), module.out_features**-0.5)
    if isinstance(module, nn.Conv2d | nn.Linear) and module.bias is not None:
        nn.init.zeros_(module.bias)


def decay_groups(parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
    """Weight decay spares BatchNorm and biases."""
    parameters = list(parameters)
    return [
        {"params": [parameter for parameter in parameters if parameter.ndim > 1]},
        {"params": [parameter for parameter in parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]


class _StemAndHead(nn.Module):
    def _build(self, stages: Iterable[Iterable[nn.Module]], num_classes: int, dropout: float) -> None:
        self.conv_stem, self.bn1 = conv(3, STEM_WIDTH, 3, stride=2), nn.BatchNorm2d(STEM_WIDTH)
        self.blocks: Any = nn.ModuleList(nn.ModuleList(stage) for stage in stages)
        self.conv_head = nn.Conv2d(TAIL_WIDTH, HEAD_WIDTH, 1)
        self.dropout, self.classifier = nn.Dropout(dropout), nn.Linear(HEAD_WIDTH, num_classes)
        self.apply(_initialise)

    def _logits(self, images: Tensor, blocks: Iterable[nn.Module]) -> Tensor:
        x = F.silu(self.bn1(self.conv_stem(images)))
        for block in blocks:
            x = block(x)
        features = F.silu(self.conv_head(x.mean((2, 3), keepdim=True))).flatten(1)
        return self.classifier(self.dropout(features))


class ChildNet(_StemAndHead):
    def __init__(self, architecture: Architecture, num_classes: int = 1000, dropout: float = 0.2) -> None:
        super().__init__()
        searched = [
            list(map(InvertedResidual, slots(stage, len(operations)), operations))
            for stage, operations in enumerate(architecture.path)
        ]
        self._build([[Separable(STEM_WIDTH)], *searched, [Pointwise(STAGES[-1][0], TAIL_WIDTH)]], num_classes, dropout)

    def forward(self, images: Tensor) -> Tensor:
        return self._logits(images, chain(*self.blocks))


class SuperNet(_StemAndHead):
    """Every operation of every slot, and the meta layer, which compares two paths' outputs on `probe_size` images."""

    def __init__(self, space: SearchSpace, num_classes: int = 1000, dropout: float = 0.0, probe_size: int = 4) -> None:
        super().__init__()
        if probe_size < 2:
            raise InputError("model.probe_size must be at least 2, because BatchNorm normalises over those images")
        self.space, self.probe_size = space, probe_size
        self.meta_layer = nn.Linear(probe_size * num_classes, 1)
        # Upstream builds a fifth slot, which no path uses, in a full third stage. Its checkpoints hold those keys.
        depths = [depth + (stage == 2 and depth == 4) for stage, depth in enumerate(space.depths)]
        searched = [
            [nn.ModuleList(InvertedResidual(slot, choice) for choice in range(len(OPERATIONS))) for slot in stage]
            for stage in map(slots, range(len(depths)), depths)
        ]
        first, last = nn.ModuleList([Separable(STEM_WIDTH)]), nn.ModuleList([Pointwise(STAGES[-1][0], TAIL_WIDTH)])
        self._build([[first], *searched, [last]], num_classes, dropout)

    def _chosen(self, path: Operations) -> list[list[nn.Module]]:
        stages = zip(self.blocks, [(0,), *path, (0,)], strict=True)
        return [[stage[slot][choice] for slot, choice in enumerate(operations)] for stage, operations in stages]

    def forward(self, images: Tensor, path: Operations) -> Tensor:
        return self._logits(images, chain(*self._chosen(path)))

    def path_parameters(self, path: Operations) -> dict[str, nn.Parameter]:
        """The weights that `forward` reads for this path, by name."""
        modules = (self.conv_stem, self.bn1, *chain(*self._chosen(path)), self.conv_head, self.classifier)
        used = {parameter for module in modules for parameter in module.parameters()}
        return {name: parameter for name, parameter in self.named_parameters() if parameter in used}

    @contextmanager
    def statistics_kept(self, path: Operations) -> Iterator[None]:
        """Here the path's BatchNorm layers still normalise by the batch, but leave their running statistics alone."""
        blocks = chain(*self._chosen(path))
        norms: list[Any] = [self.bn1]
        norms += [layer for block in blocks for layer in block.children() if hasattr(layer, "running_mean")]
        for norm in norms:
            norm.track_running_stats = False
        try:
            yield
        finally:
            for norm in norms:
                norm.track_running_stats = True

    def child(self, path: Operations) -> ChildNet:
        """A copy of the path as a network of its own."""
        with torch.device("meta"):  # draws no random numbers for weights that are about to be replaced
            child = ChildNet(Architecture(path, self.space.resolution), dropout=0.0)
        for name in ("conv_stem", "bn1", "conv_head", "classifier"):
            setattr(child, name, getattr(self, name))
        child.blocks = nn.ModuleList(map(nn.ModuleList, self._chosen(path)))
        return copy.deepcopy(child)
