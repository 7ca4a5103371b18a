"""Just before memory is written, whatever still needs its old values gets a copy of them."""

import threading
from collections import Counter
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import contexts, internals
from .pieces import as_slice, unlock_family
from .records import Record, Update, Watchers, Write, checksum, faithful_copy, same_values, watchers_of
from .saved import FIRST_HUNT_LIMIT, HUNTS_PER_LINE, SavedTensors
from .sites import Frame, capture, innermost


class Preserver:
    def __init__(self, saved: SavedTensors) -> None:
        self.saved = saved
        self._hunts: Counter[Frame | None] = Counter()
        self._splits_written_to: set[Frame | None] = set()

    def before_write(self, tensor: Tensor, operator: str) -> Any:
        if self.saved.updating:
            return None
        if "clamp" in operator:
            self.saved.listener.clamped(tensor)
        differentiable = tensor.requires_grad and torch.is_grad_enabled()
        watchers = watchers_of(tensor, create=differentiable)
        if watchers is None:
            return None
        if watchers:
            self._preserve(watchers, tensor, operator)
        if watchers.gradient is not None:
            self._updated_by_hand(watchers)
        if watchers.contexts and differentiable:
            write = Write(capture(with_modules=True), operator)
            contexts.preserve(watchers, write, partial(self.saved.verify, visible=False))
        if watchers.splits and differentiable and internals.is_locked_piece(tensor):
            self._splits_written_to |= watchers.splits
            unlock_family(tensor)
            self.saved.listener.piece_written(tensor, Write(capture(with_modules=True), operator))
        if not torch.is_grad_enabled():
            return None
        thread = threading.get_ident()
        self.saved.writing[thread] = (watchers, tensor, tensor._version, operator)
        return thread

    def after_write(self, token: Any) -> None:
        self.saved.writing.pop(token, None)

    def _preserve(self, watchers: Watchers, tensor: Tensor, operator: str) -> None:
        records = watchers.live()
        if tensor.__dict__.get("_safetrain_own_version"):
            # Recurrent cells write to disjoint pieces of one storage, each with a version of its own.
            offset = tensor.storage_offset()
            records = [
                record for record in records if record.tensor is None or record.tensor.storage_offset() == offset
            ]
        else:
            watchers.clear()
        if internals.in_backward() and not internals.backward_keeps_graph():
            records = [record for record in records if not record.read]  # a backward may reuse what it has read
        if not records:
            return
        write = Write(capture(with_modules=True), operator)
        for record in self._unless_stepped_by_hand(watchers, records, write):
            if record.write is None:
                record.write = write
                self._copy_now(record, tensor.untyped_storage())

    def _updated_by_hand(self, watchers: Watchers) -> None:
        watchers.written = not internals.in_backward()
        if watchers.written and watchers.reused is not None:
            self.saved.listener.applied_again(watchers.reused)

    def _unless_stepped_by_hand(self, watchers: Watchers, records: list[Record], write: Write) -> list[Record]:
        """A trained weight that is written outside any forward, once a backward has run, is being stepped."""
        if not watchers.trained or write.stack.modules or internals.in_backward():
            return records
        for record in records:
            if record.backwards < self.saved.backwards:
                record.update = Update(write.stack, internals.sequence_number(), threading.get_ident())
        return [record for record in records if record.backwards == self.saved.backwards]

    def before_rebind(self, parameter: Tensor, memory: Tensor) -> None:
        """For `parameter.data = memory`. `p.data -= step` assigns the same memory, as does a move to where it is."""
        watchers = watchers_of(parameter)
        if watchers is not None and watchers.gradient is not None and watchers_of(memory) is not watchers:
            self._updated_by_hand(watchers)
            if (successor := watchers_of(memory, create=True)) is not None:
                successor.gradient, successor.written, successor.weight = watchers.gradient, True, True
        if self.saved.updating or not watchers or watchers_of(memory) is watchers or memory.shape != parameter.shape:
            return
        write = Write(capture(with_modules=True), "aten::set_data")
        if memory.device == parameter.device and memory.dtype == parameter.dtype and not same_values(memory, parameter):
            for record in self._unless_stepped_by_hand(watchers, watchers.live(), write):
                record.write = record.write or write

    def _copy_now(self, record: Record, storage: torch.UntypedStorage) -> None:
        if record.foreign is not None:
            record.foreign.written_in_scope = record.foreign.scope.open
        if record.copy is not None or not storage.nbytes():
            return
        with torch.no_grad():
            saved: Any = record.tensor if record.foreign is None else record.foreign.view_of(storage)
            unseen_before = record.checksum is not None and not bool(record.checksum == checksum(saved))
            if record.foreign is not None or (saved._version == record.version and not unseen_before):
                record.copy = faithful_copy(saved)
            elif not record.read:
                record.write = None  # an earlier write escaped us, so these are not the saved values any more

    def after_split(self, source: Tensor, pieces: list[Tensor], operator: str) -> list[Tensor]:
        if "unsafe" in operator:
            for piece in pieces:
                piece._safetrain_own_version = True  # type: ignore[attr-defined]
        elif (watchers := watchers_of(source, create=True)) is not None and not watchers.weight:
            if (line := innermost()) in self._splits_written_to:
                return [as_slice(source, piece) for piece in pieces]
            watchers.splits |= {line}
        return pieces

    def expose(self, tensor: Tensor) -> None:
        """NumPy is about to get a view of this memory, and no operator will tell us of its writes."""
        if (watchers := watchers_of(tensor)) is None:
            return
        watchers.exposed = not watchers.weight
        for record in watchers.live():
            self._copy_now(record, tensor.untyped_storage())
            small = record.tensor is not None and record.copy is not None and record.copy.nbytes <= FIRST_HUNT_LIMIT
            if small and self.saved.auditing and record.write is None and self._hunts[record.frame] < HUNTS_PER_LINE:
                self._hunts[record.frame] += 1
                self.saved.hunt.follow(record)
