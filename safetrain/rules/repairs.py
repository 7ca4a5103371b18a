"""The overwrites that a session has met: one finding for each cause, and what must be watched from now on."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from ..findings.finding import Finding
from . import overwrites
from .records import Record, Write
from .sites import Stack


class Repairs:
    def __init__(self, root: nn.Module | None, raise_findings: Callable[[Iterable[Finding]], None]) -> None:
        self._root, self._raise_findings = root, raise_findings
        self.needed = False
        self.savers: set[nn.Module | None] = set()
        """The modules in which an overwritten tensor was saved; None stands for anywhere."""
        self.writers: set[str] = set()
        """The operators that overwrote them."""
        self._causes_seen: set[tuple[Any, ...]] = set()
        self._unreported: list[tuple[float, tuple[Any, ...], Finding]] = []

    def learn(self, rehearsed: "Repairs") -> None:
        self.needed |= rehearsed.needed
        self.savers |= rehearsed.savers
        self.writers |= rehearsed.writers

    def note_overwrite(
        self, record: Record, current: Tensor, visible: bool, backward: Stack, after_a_gap: bool
    ) -> Finding | None:
        """None for a cause that is known and repaired. `after_a_gap`: earlier steps would not have shown it."""
        self.needed, write = True, record.write
        if record.stack is not None:
            self.savers.add(next(iter(record.stack.modules), None))
        if write is not None and write.operator is not None:
            self.writers.add(write.operator)
        cause = (record.frame, write and write.stack.frames[:1], write and tuple(map(id, write.stack.modules[:1])))
        if record.copy is not None and cause in self._causes_seen:
            return None
        finding = overwrites.overwritten(record, current, visible, backward, self._root)
        if after_a_gap and not visible:
            finding.notes.append("an audit found this, so steps since the last audit may have had wrong gradients")
        self._unreported.append((math.inf if write is None else write.serial, cause, finding))
        return finding

    def note_piece(self, piece: Tensor, write: Write) -> None:
        self.needed = True
        self.savers.add(None)
        if (cause := write.stack.frames[:1]) not in self._causes_seen:
            self._causes_seen.add(cause)
            self._raise_findings([overwrites.piece_written(piece, write, self._root)])

    def report(self) -> None:
        """Backward meets the last write first, but the first write is the first cause."""
        if self._unreported:
            found, self._unreported = self._unreported[::-1], []
            found.sort(key=lambda item: item[0])
            self._causes_seen.update(cause for _, cause, _ in found)
            self._raise_findings(finding for _, _, finding in found)
