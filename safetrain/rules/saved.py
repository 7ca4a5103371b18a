"""Backward reads each tensor as it was saved: a tensor is copied just before something writes to it.

Hooks switch off autograd's own version check, so `_verify` must answer for every change.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol
from weakref import ReferenceType, ref

import torch
from torch import Tensor

from . import contexts, internals
from .hunt import Hunt
from .internals import never_compiled
from .pieces import as_slice, unlock_family
from .records import (
    Foreign,
    HookScope,
    Record,
    Update,
    Watchers,
    Write,
    checksum,
    faithful_copy,
    same_values,
    watchers_of,
)
from .sites import Frame, Stack, capture, innermost

EXPOSED_COPY_LIMIT = 16 * 2**20
"""Bytes. A larger tensor that NumPy shares is checked in audits, not copied on every step."""
FIRST_HUNT_LIMIT = 2**20
HUNTS_PER_LINE = 64


class Listener(Protocol):
    def overwritten(self, record: Record, current: Tensor, *, visible: bool) -> None: ...
    def stepped_early(self, update: Update, forward: Stack | None) -> None: ...
    def piece_written(self, piece: Tensor, write: Write) -> None: ...
    def applied_again(self, backward: Stack) -> None: ...
    def clamped(self, tensor: Tensor) -> None: ...


class _Generation:
    """Shared by the records made between two updates; while it is alive, so is one of their graphs."""


def _backward_ignores(tensor: Tensor) -> bool:
    """Whether the running node's own forward kernel wrote this tensor after it was saved, by design."""
    node: Any = internals.running_node()
    name = "" if node is None else node.name()
    if "BatchNorm" in name:  # in training mode the running statistics are saved, updated, and not used
        modes = (getattr(node, f"_saved_{flag}", None) for flag in ("training", "train", "update"))
        training = next(
            (mode for mode in modes if mode is not None), "NoUpdate" not in name and "NoTraining" not in name
        )
        return training and tensor.dim() == 1 and not getattr(watchers_of(tensor), "weight", False)
    return name.startswith("RreluWithNoise") or ("Rnn" in name and tensor.dtype == torch.uint8)


class SavedTensors:
    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.auditing = False
        self.copy_allowance = 0
        """Bytes that this audit may still copy. Past that it keeps checksums, which find a write but cannot undo it."""
        self.backwards = 0
        self.updating = False
        """True inside an optimizer's step, whose writes `before_update` has already accounted for."""
        self.suspects: Counter[Frame | None] = Counter()
        """Lines whose saved tensors were overwritten unseen. These are copied on saving from then on."""
        self.hunt = Hunt()
        self._hunts: Counter[Frame | None] = Counter()
        self._splits_written_to: set[Frame | None] = set()
        self._generation = _Generation()
        self._earlier_generations: list[ReferenceType[_Generation]] = []
        self._writing: dict[int, tuple[Watchers, Tensor, int, str]] = {}

    @never_compiled
    def pack(self, tensor: Tensor) -> Record:
        record, watchers = self._record(tensor)
        record.tensor = tensor.detach()  # keeping an output itself would make a cycle through its node
        if watchers is not None and (self.auditing or watchers.exposed or self.suspects):
            self._guard_against_unseen_writes(record, watchers)
        return record

    def _record(self, tensor: Tensor) -> tuple[Record, Watchers | None]:
        record = Record()
        record.version, record.backwards, record.generation = tensor._version, self.backwards, self._generation
        if self.auditing:
            record.stack = capture(with_modules=True)
        record.frame = innermost()
        watchers = watchers_of(tensor, create=True)
        if watchers is None:
            return record, None
        if watchers.weight:
            watchers.trained = tensor.requires_grad
        if tensor.is_leaf or (self.auditing and internals.is_saved_as_input(tensor)):
            record.original = tensor
        if len(watchers) % 32 == 31:  # a frozen weight is saved for ever and never written
            watchers[:] = map(ref, watchers.live())
        watchers.append(ref(record))
        if self._writing and (writing := self._writing.get(threading.get_ident())):
            # `a[0] *= a[1]` saves an operand inside the very operator that is about to overwrite it.
            target_watchers, target, version, operator = writing
            if target_watchers is watchers and target._version == version and "rrelu" not in operator:
                record.copy, record.write = faithful_copy(tensor), Write(capture(with_modules=True), operator)
        return record, watchers

    def _guard_against_unseen_writes(self, record: Record, watchers: Watchers) -> None:
        assert record.tensor is not None
        if record.copy is not None:
            return
        size = record.tensor.nbytes
        suspected = record.frame in self.suspects
        if suspected or (watchers.exposed and size <= EXPOSED_COPY_LIMIT):
            record.copy = faithful_copy(record.tensor)
            if suspected and self.suspects[record.frame] < HUNTS_PER_LINE:
                self.suspects[record.frame] += 1
                self.hunt.follow(record)
            elif not self.backwards and size <= FIRST_HUNT_LIMIT:
                self.hunt.follow(record)
        elif self.auditing and size <= self.copy_allowance:
            self.copy_allowance -= size
            record.copy = faithful_copy(record.tensor)
        elif self.auditing:
            record.checksum = checksum(record.tensor)

    @never_compiled
    def unpack(self, record: Record) -> Tensor:
        tensor: Any = record.tensor
        record.read = True
        original = record.original
        if (
            original is not None
            and original._version == record.version
            and original.untyped_storage() is not tensor.untyped_storage()
        ):
            return self._verify_rebound(record, original)
        if (
            record.copy is None
            and record.checksum is None
            and record.update is None
            and tensor._version == record.version
        ):
            return tensor
        return self._verify(record, tensor, visible=tensor._version != record.version)

    def _verify_rebound(self, record: Record, parameter: Tensor) -> Tensor:
        """`parameter.data = ...` makes plain autograd read the new memory, while the record holds the old."""
        assert record.tensor is not None
        if record.copy is None and record.tensor.untyped_storage().nbytes():
            record.copy = record.tensor
        if record.copy is None or record.copy.device != parameter.device:  # sharded or offloaded, and brought back
            return parameter.detach()
        return self._verify(record, parameter.detach(), visible=False)

    def _verify(self, record: Record, current: Tensor, *, visible: bool) -> Tensor:
        if record.update is not None and record.update.happened:
            self.listener.stepped_early(record.update, stack_of(record))
            if record.copy is None and visible:  # the finding is ignored, but autograd would not let this pass
                raise RuntimeError(f"a weight {internals.OVERWRITE_ERROR}")
            return current if record.copy is None else record.copy
        if not visible:
            if record.copy is not None:
                intact = same_values(record.copy, current)
            else:
                intact = record.checksum is None or bool(record.checksum == checksum(current))
            if intact or _backward_ignores(current):
                return current
        if record.write is None or record.write.operator is None:
            named = record.write is not None
            self.suspects[record.frame] = HUNTS_PER_LINE if named else self.suspects[record.frame]
        self.listener.overwritten(record, current, visible=visible)
        return current if record.copy is None else record.copy

    def compose(self, pack: Callable[..., Any], unpack: Callable[..., Any], scope: HookScope) -> tuple[Any, Any]:
        """Hooks that do what the given ones do, and still notice an overwrite."""

        @never_compiled
        def composed_pack(tensor: Tensor) -> Record:
            record, watchers = self._record(tensor)
            geometry: Any = watchers and (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
            record.foreign = Foreign(None, geometry, watchers or Watchers(), scope, record.write is not None)
            record.foreign.packed = pack(tensor)
            return record

        @never_compiled
        def composed_unpack(record: Record) -> Tensor:
            foreign: Any = record.foreign
            tensor = unpack(foreign.packed)
            if record.copy is None and record.update is None:
                return tensor
            # Hooks that made a copy of their own are out of a write's reach. A recomputation repeats the write.
            if watchers_of(tensor) is foreign.watchers or (scope.recomputes and foreign.written_in_scope):
                return self._verify(record, tensor, visible=False)
            return tensor

        return composed_pack, composed_unpack

    def before_write(self, tensor: Tensor, operator: str) -> Any:
        if self.updating:
            return None
        if "clamp" in operator:
            self.listener.clamped(tensor)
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
            contexts.preserve(watchers, write, partial(self._verify, visible=False))
        if watchers.splits and differentiable and internals.is_locked_piece(tensor):
            self._splits_written_to |= watchers.splits
            unlock_family(tensor)
            self.listener.piece_written(tensor, Write(capture(with_modules=True), operator))
        if not torch.is_grad_enabled():
            return None
        thread = threading.get_ident()
        self._writing[thread] = (watchers, tensor, tensor._version, operator)
        return thread

    def after_write(self, token: Any) -> None:
        self._writing.pop(token, None)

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
            self.listener.applied_again(watchers.reused)

    def _unless_stepped_by_hand(self, watchers: Watchers, records: list[Record], write: Write) -> list[Record]:
        """A trained weight that is written outside any forward, once a backward has run, is being stepped."""
        if not watchers.trained or write.stack.modules or internals.in_backward():
            return records
        for record in records:
            if record.backwards < self.backwards:
                record.update = Update(write.stack, internals.sequence_number(), threading.get_ident())
        return [record for record in records if record.backwards == self.backwards]

    def before_rebind(self, parameter: Tensor, memory: Tensor) -> None:
        """For `parameter.data = memory`. `p.data -= step` assigns the same memory, as does a move to where it is."""
        watchers = watchers_of(parameter)
        if watchers is not None and watchers.gradient is not None and watchers_of(memory) is not watchers:
            self._updated_by_hand(watchers)
            if (successor := watchers_of(memory, create=True)) is not None:
                successor.gradient, successor.written, successor.weight = watchers.gradient, True, True
        if self.updating or not watchers or watchers_of(memory) is watchers or memory.shape != parameter.shape:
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
            if small and self.auditing and record.write is None and self._hunts[record.frame] < HUNTS_PER_LINE:
                self._hunts[record.frame] += 1
                self.hunt.follow(record)

    def before_update(self, parameters: Iterable[Tensor], update: Update) -> None:
        """What still holds these weights is stale from now on. It is not copied: most such graphs are only kept."""
        alive = [item for item in self._earlier_generations if item() is not None]
        self._earlier_generations = [*alive[:8], *alive[8:][-8:], ref(self._generation)]
        self._generation = _Generation()
        if not self.older_graph_is_alive():
            return
        for parameter in parameters:
            if watchers := watchers_of(parameter):
                for record in watchers.live():
                    record.update = update
                if update.found_inf is None:
                    watchers.clear()

    def older_graph_is_alive(self) -> bool:
        return any(generation() is not None for generation in self._earlier_generations)


def stack_of(record: Record) -> Stack:
    return record.stack or Stack(() if record.frame is None else (record.frame,))
