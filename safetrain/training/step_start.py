"""What is kept from just before each training step, so that it can be run again or its damage undone."""

from typing import Any

import torch
from torch import Tensor, nn

from ..rules.doors import clone_batch
from ..rules.health import is_finite
from ..rules.snapshot import Generators

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class BufferBackup:
    """Small buffers are joined, since one copy of them all costs less than one copy of each."""

    def __init__(self, module: nn.Module) -> None:
        # A stock BatchNorm keeps its tensors, and its count of batches affects no output.
        norms = [child for child in module.modules() if type(child) in _BATCH_NORMS]
        self._statistics = [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var)]
        self._tables = [
            child._buffers for child in module.modules() if child._buffers and type(child) not in _BATCH_NORMS
        ]
        self._identities: list[int] | None = None
        self._groups: list[list[Tensor]] = []
        self._joined: list[Tensor] = []
        self._large: list[Tensor] = []
        self._copies: dict[int, tuple[int, Tensor]] = {}

    def _regroup(self, buffers: list[Any]) -> None:
        groups: dict[Any, list[Tensor]] = {}
        self._large = []
        for buffer in buffers:
            if (
                buffer is None
                or nn.parameter.is_lazy(buffer)
                or buffer.layout != torch.strided
                or buffer.is_inference()
            ):
                continue
            if buffer.dim() <= 1 and buffer.numel() <= 2**16:
                groups.setdefault((buffer.dtype, buffer.device, buffer.dim()), []).append(buffer)
            elif 0 not in buffer.stride():
                self._large.append(buffer)
        self._groups = list(groups.values())
        self._copies = {id(buffer): self._copies[id(buffer)] for buffer in self._large if id(buffer) in self._copies}

    def take(self) -> None:
        buffers = [buffer for table in self._tables for buffer in table.values()]
        if (identities := list(map(id, buffers))) != self._identities:
            self._regroup([*buffers, *self._statistics])
            self._identities = identities
        with torch.no_grad():
            self._joined = [(torch.cat if group[0].dim() else torch.stack)(group) for group in self._groups]
            for buffer in self._large:
                if self._copies.get(id(buffer), (None,))[0] != buffer._version:
                    self._copies[id(buffer)] = (buffer._version, buffer.clone())

    def restore(self, only_non_finite: bool = False) -> None:
        pairs = [(buffer, self._copies[id(buffer)][1]) for buffer in self._large]
        for group, joined in zip(self._groups, self._joined):
            if sum(buffer.numel() for buffer in group) == len(joined):
                pairs += zip(group, joined.split([buffer.numel() for buffer in group]))
        for buffer, values in pairs:
            if buffer.numel() == values.numel() and not (only_non_finite and is_finite(buffer)):
                buffer.data.copy_(values.view(buffer.shape))


class StepStart:
    """The attributes of stock layers are left out: a forward does not change them, and they are most of the cost."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self.buffers = BufferBackup(module)
        custom = [
            child
            for child in module.modules()
            if not type(child).__module__.startswith(("torch.nn.", "torchvision.", "timm."))
        ]
        self._tables = [vars(child) for child in custom] + [child._buffers for child in custom if child._buffers]
        self._device = device
        self.arguments: tuple[Any, ...] = ()

    def take(self, arguments: tuple[Any, ...]) -> None:
        self.arguments = clone_batch(arguments)
        self._generators = Generators(self._device)
        self._contents = [table.copy() for table in self._tables]

    def restore(self) -> None:
        self._generators.restore()
        self.buffers.restore()
        for table, content in zip(self._tables, self._contents):
            table.clear()
            table.update(content)
