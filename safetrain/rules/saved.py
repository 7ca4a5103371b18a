"""Autograd's saved-tensor hooks, through which backward reads each tensor as it was saved.

Hooks switch off autograd's own version check, so `verify` must answer for every change.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, Protocol
from weakref import ReferenceType, ref

import torch
from torch import Tensor
from torch.nn import Parameter

from . import internals
from .hunt import Hunt
from .internals import in_backward, never_compiled, sequence_number
from .records import (
    Foreign,
    HookScope,
    Record,
    Update,
    Watchers,
    Write,
    checksum,
    faithful_copy,
    record_of,
    same_values,
    stack_of,
    watchers_of,
)
from .sites import Frame, OperatorStacks, Stack, capture, innermost
from .tickets import BATCH, READ, TICKETS, WIDTH, Bundle, Ticket

EXPOSED_COPY_LIMIT = 16 * 2**20
"""Bytes. A larger tensor that NumPy shares is checked in audits, not copied on every step."""
FIRST_HUNT_LIMIT = 2**20
HUNTS_PER_LINE = 64

_UNSORTED = TICKETS.unsorted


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
        self._generation = _Generation()
        self._earlier_generations: list[ReferenceType[_Generation]] = []
        self.writing: dict[int, tuple[Watchers, Tensor, int, str]] = {}
        """For each thread that is inside a writing operator: the target, its version, and the operator."""
        self._stacks = OperatorStacks()
        self._node = -1
        self._bundle: ReferenceType[Bundle] = ref(Bundle())
        """That of the node with this sequence number."""

    @never_compiled
    def pack(self, tensor: Tensor) -> Record | Ticket:
        """Most of the cost of a watched step is here, and each question to torch counts."""
        kind = type(tensor)
        if self.auditing or self.suspects or self.writing or not (kind is Tensor or kind is Parameter):
            return self.pack_in_full(tensor)
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return self.pack_in_full(tensor)
        if not storage.resizable():  # NumPy may hold it
            return self.pack_in_full(tensor)
        node = sequence_number()
        if node != self._node or (bundle := self._bundle()) is None:
            if in_backward():
                return self.pack_in_full(tensor)
            bundle = self._start_bundle(node)
        place, trained = len(bundle), tensor.requires_grad
        if kind is Parameter:
            bundle += (tensor, tensor._version, storage, tensor, trained, False)
        elif not trained or tensor.is_leaf:
            bundle += (tensor.detach(), tensor._version, storage, tensor, trained, False)
        else:
            base = tensor._base
            bundle += (tensor.detach(), tensor._version, storage, None, base is not None and base.is_leaf, False)
        if bundle.records is not None:  # it was sorted before it was complete
            _UNSORTED.append(self._bundle)
        return bundle, place

    def _start_bundle(self, node: int) -> Bundle:
        if len(_UNSORTED) > BATCH:  # forwards that no backward follows
            TICKETS.sort()
        bundle = Bundle()
        bundle.frame, bundle.records = innermost(), None
        bundle.backwards, bundle.generation = self.backwards, self._generation
        self._node, self._bundle = node, ref(bundle)
        _UNSORTED.append(self._bundle)
        return bundle

    def after_backward(self) -> None:
        self.backwards += 1
        self._node, self._stacks = -1, OperatorStacks()  # a stack keeps its modules alive
        TICKETS.sort()

    @never_compiled
    def pack_in_full(self, tensor: Tensor) -> Record:
        record, watchers = self._record(tensor)
        record.tensor = tensor.detach()  # keeping an output itself would make a cycle through its node
        if watchers is not None and (self.auditing or watchers.exposed or self.suspects):
            self._guard_against_unseen_writes(record, watchers)
        return record

    def _record(self, tensor: Tensor) -> tuple[Record, Watchers | None]:
        record = Record()
        record.version, record.backwards, record.generation = tensor._version, self.backwards, self._generation
        if self.auditing:
            record.stack = self._stacks.capture()
            record.frame = next(iter(record.stack.frames), None)
        else:
            record.frame = innermost()
        watchers = watchers_of(tensor, create=True)
        if watchers is None:
            return record, None
        if tensor.is_leaf or (self.auditing and internals.is_saved_as_input(tensor)):
            record.original = tensor
        watchers.add(record, tensor.requires_grad)
        if self.writing and (writing := self.writing.get(threading.get_ident())):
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
    def unpack(self, saved: Record | Ticket) -> Tensor:
        if type(saved) is tuple:
            bundle, place = saved
            alias, version, storage, leaf, _, _ = bundle[place : place + WIDTH]
            unclaimed = not bundle.records or place not in bundle.records
            if unclaimed and alias._version == version and (leaf is None or leaf.untyped_storage() is storage):
                bundle[place + READ] = True
                return alias
        record = record_of(saved)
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
        return self.verify(record, tensor, visible=tensor._version != record.version)

    def _verify_rebound(self, record: Record, parameter: Tensor) -> Tensor:
        """`parameter.data = ...` makes plain autograd read the new memory, while the record holds the old."""
        assert record.tensor is not None
        if record.copy is None and record.tensor.untyped_storage().nbytes():
            record.copy = record.tensor
        if record.copy is None or record.copy.device != parameter.device:  # sharded or offloaded, and brought back
            return parameter.detach()
        return self.verify(record, parameter.detach(), visible=False)

    def verify(self, record: Record, current: Tensor, *, visible: bool) -> Tensor:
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
                return self.verify(record, tensor, visible=False)
            return tensor

        return composed_pack, composed_unpack

    def before_update(self, parameters: Iterable[Tensor], update: Update) -> None:
        """What still holds these weights is stale from now on. It is not copied: most such graphs are only kept."""
        alive = [item for item in self._earlier_generations if item() is not None]
        self._earlier_generations = [*alive[:8], *alive[8:][-8:], ref(self._generation)]
        self._generation, self._node = _Generation(), -1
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
