"""Under DDP, every rank must step on the same gradients."""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import distributed, nn

from ..findings.finding import Finding
from . import gradient_findings as wording
from . import internals
from .gradients import Backward, Ledger, Slot
from .records import checksum
from .sites import Stack


class Replicas:
    """Ranks compare gradients only if a backward ran with no collective in it, which DDP's averaging would be."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.wrappers: WeakSet[nn.parallel.DistributedDataParallel] = WeakSet()

    def construct(self, original: Callable[..., None], wrapper: Any, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        self.wrappers.add(wrapper)

    def collectives(self) -> int:
        if not self.wrappers:
            return 0
        return sum(internals.collectives_so_far(wrapper.process_group) for wrapper in self.wrappers)

    def averaged(self, backward: Backward | None) -> bool:
        return not self.wrappers or (backward is not None and backward.averaged and all(map(_finished, self.wrappers)))

    def fault_in_step(self, slots: list[Slot], step: Stack) -> Finding | None:
        for wrapper in self.wrappers:
            if wrapper.process_group.size() == 1 or getattr(wrapper, "_comm_hooks", None):
                continue
            fresh = [slot for slot in slots if slot.seen is not None and slot.applied is None]
            doubtful = [slot for slot in fresh if (slot.edited if slot.source is None else not slot.source.averaged)]
            if not _finished(wrapper):
                return wording.not_averaged(step, self.ledger.latest.stack if self.ledger.latest else None)
            if not doubtful:
                continue
            owned = {id(p) for name, p in wrapper.module.named_parameters() if name not in wrapper.parameters_to_ignore}
            shared = [slot for slot in fresh if id(slot.parameter) in owned]
            if shared and not _equal_on_all_ranks(shared, wrapper.process_group):
                origin = (doubtful or shared)[0].source or self.ledger.latest
                return wording.not_averaged(step, origin.stack if origin else None)
        return None


def _finished(wrapper: Any) -> bool:
    """False after a backward that reached only some of DDP's buckets."""
    try:
        wrapper._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def _equal_on_all_ranks(slots: list[Slot], group: Any) -> bool:
    gradients: list[Any] = [slot.parameter.grad for slot in slots]
    total = torch.stack([checksum(item.to_dense()).to(gradients[0].device, torch.int64) for item in gradients]).sum()
    extremes = torch.stack([total, -total])
    distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
    return bool(extremes[0] == -extremes[1])
