"""The prioritised board: the best paths so far, which teach the others."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .space import Operations, path_flops


@dataclass(frozen=True, eq=False)
class Entry:
    path: Operations
    top1: float
    images: Tensor  # [S, 3, H, W], the probe on which a student is compared with this path
    probabilities: Tensor  # [S, classes], this path's own on the probe


@dataclass(frozen=True)
class Board:
    """Immutable, with the best entry first. A path is on it at most once."""

    size: int
    accuracy_gap: float
    entries: tuple[Entry, ...] = ()

    def admits(self, path: Operations, top1: float) -> bool:
        if len(self.entries) < self.size or any(entry.path == path for entry in self.entries):
            return True
        worst = self.entries[-1]
        needed = 0 if path_flops(path) < path_flops(worst.path) else self.accuracy_gap
        return top1 > worst.top1 + needed

    def holding(self, entries: Iterable[Entry]) -> "Board":
        ranked = sorted(entries, key=lambda entry: (entry.top1, path_flops(entry.path)), reverse=True)
        return replace(self, entries=tuple(ranked[: self.size]))

    def adding(self, newcomer: Entry) -> "Board":
        return self.holding([*(entry for entry in self.entries if entry.path != newcomer.path), newcomer])

    def to(self, device: torch.device) -> "Board":
        return self.holding(
            replace(entry, images=entry.images.to(device), probabilities=entry.probabilities.to(device))
            for entry in self.entries
        )

    def state(self) -> list[dict[str, Any]]:
        return [dict(vars(entry)) for entry in self.entries]

    def restored(self, state: list[dict[str, Any]]) -> "Board":
        return self.holding(Entry(**fields) for fields in state)
