"""What is known about one tensor that autograd saved."""

import ctypes
import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import ReferenceType, ref

import torch
from torch import Tensor, nn

from . import internals
from .sites import Frame, Stack
from .tickets import TICKETS, WIDTH, Bundle, Entry, Ticket

_memcmp = ctypes.CDLL(None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, so that NaN equals itself."""
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.element_size()])


def _is_block(tensor: Tensor) -> bool:
    """Whether its values are exactly one stretch of the CPU's memory."""
    if type(tensor) is not Tensor or not tensor.is_cpu or tensor.is_complex() or tensor.is_neg():
        return False
    dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
    return dense and tensor.untyped_storage().nbytes() >= tensor.nbytes > 0


def same_values(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if _is_block(first) and _is_block(second) and first.stride() == second.stride():
        return not _memcmp(first.data_ptr(), second.data_ptr(), first.nbytes)  # several times as fast as `torch.equal`
    return torch.equal(_bits(first), _bits(second))


def checksum(tensor: Tensor) -> Tensor:
    bits = _bits(tensor)
    return bits.sum(dtype=bits.dtype)


def faithful_copy(tensor: Tensor) -> Tensor:
    """A copy with the same strides where that is cheap, since the layout picks the kernel and so the rounding."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_contiguous():
        return tensor.clone()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    if 0 < extent < tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):  # expanded
        return tensor.as_strided((extent,), (1,)).clone().as_strided(tensor.shape, tensor.stride())
    return tensor.clone()


@dataclass
class Update:
    """One optimizer step, or one hand-written update of a parameter."""

    stack: Stack
    sequence_number: int
    thread: int
    found_inf: Tensor | None = None

    @property
    def happened(self) -> bool:
        """A fused step runs even when the scaler has it skipped. Reading that waits for the device."""
        return self.found_inf is None or not self.found_inf.item()


@dataclass
class Write:
    stack: Stack
    operator: str | None
    """None if no torch operator made it."""
    serial: int = field(default_factory=itertools.count().__next__)


class Record:
    """Class attributes are the defaults, because one is built for every saved tensor."""

    tensor: Tensor | None = None
    """An alias of the saved tensor. None under foreign hooks, whose purpose may be to free it."""
    version: int = 0
    frame: Frame | None = None
    backwards: int = 0
    """How many backward passes had run when it was saved."""
    generation: Any = None
    stack: Stack | None = None
    copy: Tensor | None = None
    checksum: Tensor | None = None
    write: Write | None = None
    update: Update | None = None
    original: Tensor | None = None
    """The tensor itself, for a leaf or an input: plain autograd follows it to new memory if its `.data` is assigned."""
    read = False
    foreign: "Foreign | None" = None


@dataclass
class Foreign:
    """A tensor saved under someone else's hooks."""

    packed: Any
    geometry: tuple[torch.dtype, int, torch.Size, tuple[int, ...]]
    watchers: "Watchers"
    scope: "HookScope"
    written_in_scope: bool = False

    def view_of(self, storage: torch.UntypedStorage) -> Tensor:
        dtype, offset, shape, strides = self.geometry
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


@dataclass
class HookScope:
    recomputes: bool
    open: bool = True


class Watchers(list[ReferenceType[Record]]):
    """The records of one storage. It hangs on the storage object, and so dies with it."""

    exposed = False
    """Whether NumPy or other foreign code can write to the memory."""
    weight = False
    """Whether the memory is that of a parameter, or of another leaf that gets a gradient."""
    trained = False
    splits: frozenset[Frame | None] = frozenset()
    """The lines that cut it into pieces."""
    contexts: tuple[tuple[ReferenceType[Any], str, Stack], ...] = ()
    """The custom Functions that keep it as an attribute of `ctx`, each with the name and the line."""
    # For a weight in a program with no optimizer:
    gradient: tuple[int, int] | None = None
    """The identity and version of its gradient, after the last backward."""
    written = False
    reused: Stack | None = None
    """The backward that added to a gradient which had been applied already."""

    def add(self, record: Record, trained: bool) -> None:
        if self.weight:
            self.trained = trained
        if len(self) % 32 == 31:  # a frozen weight is saved for ever and never written
            self[:] = map(ref, self.live())
        self.append(ref(record))

    def live(self) -> list[Record]:
        return [record for reference in self if (record := reference()) is not None]


def is_ours(packed: Any) -> bool:
    return isinstance(packed, Record) or (type(packed) is tuple and len(packed) == 2 and type(packed[0]) is Bundle)


def record_of(saved: Record | Ticket) -> Record:
    if isinstance(saved, Record):
        return saved
    bundle, place = saved
    if bundle.records is None:
        TICKETS.sort()
    assert bundle.records is not None
    if place not in bundle.records:
        entry, record = Entry(*bundle[place : place + WIDTH]), Record()
        record.tensor = entry.tensor.detach() if entry.tensor is entry.leaf else entry.tensor
        record.version, record.original, record.read = entry.version, entry.leaf, entry.read
        record.frame, record.backwards, record.generation = bundle.frame, bundle.backwards, bundle.generation
        bundle.records[place] = record
        if (watchers := entry.storage.__dict__.get("_safetrain")) is None:
            weight = entry.trained or (entry.leaf is not None and _is_weight(entry.leaf))
            watchers = _start_watching(entry.tensor, entry.storage, weight)
        if watchers is not None:
            watchers.add(record, entry.trained)
    return bundle.records[place]


def _is_weight(tensor: Tensor) -> bool:
    owner = tensor if tensor._base is None else tensor._base
    return owner.is_leaf and (
        (owner.requires_grad and not internals.in_backward()) or issubclass(type(owner), nn.Parameter)
    )


def _start_watching(tensor: Tensor, storage: Any, weight: bool) -> Watchers | None:
    if not internals.has_plain_memory(tensor):
        return None
    watchers = storage._safetrain = Watchers()
    watchers.weight = weight
    # Weights from a mapped file and batches from a worker cannot be resized either, but NumPy does not hold them.
    watchers.exposed = not (storage.resizable() or weight or storage.is_shared())
    return watchers


def watchers_of(tensor: Tensor, create: bool = False) -> Watchers | None:
    """None for a tensor with no plain memory of its own; only its version is checked then."""
    try:
        storage: Any = tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return None
    for ticket in TICKETS.claim(storage):
        record_of(ticket)
    watchers = storage.__dict__.get("_safetrain")
    if watchers is None and create:
        return _start_watching(tensor, storage, _is_weight(tensor))
    return watchers


def stack_of(record: Record) -> Stack:
    return record.stack or Stack(() if record.frame is None else (record.frame,))
