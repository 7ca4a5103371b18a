"""The least that can be kept about a saved tensor. Most are never written to, and so never need a full record.

Each object that is built for a saved tensor costs time twice, the second time in Python's garbage collector. So one
list holds all that an operator saves, and autograd gets a ticket: that list and a place in it.
"""

from collections import deque
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import ReferenceType

from torch import Tensor, UntypedStorage

from .sites import Frame

BATCH = 4096
"""How many bundles or tickets, dead ones included, may pile up before they are looked through."""


class Entry(NamedTuple):
    """The values that a bundle holds for each tensor, in their order."""

    tensor: Tensor
    """An alias; or a parameter itself, which cannot change its memory or shape unseen."""
    version: int
    storage: UntypedStorage
    leaf: Tensor | None
    """The tensor itself, if it has no history."""
    trained: bool
    """Whether it is, or is a view of, a leaf that gets a gradient."""
    read: bool


WIDTH, STORAGE, READ = len(Entry._fields), Entry._fields.index("storage"), Entry._fields.index("read")


class Bundle(list[Any]):
    __slots__ = ("__weakref__", "backwards", "frame", "generation", "records")
    __eq__ = object.__eq__  # a list would compare its tensors

    frame: Frame | None
    backwards: int
    generation: Any
    records: dict[int, Any] | None
    """For each place, the record that has taken over. None until the bundle is sorted."""


Ticket = tuple[Bundle, int]


class Tickets:
    """The tickets that no record has taken over. They are sorted by memory only when somebody asks."""

    def __init__(self) -> None:
        self.unsorted: deque[ReferenceType[Bundle]] = deque()
        self._by_storage: dict[int, list[tuple[ReferenceType[Bundle], int]]] = {}
        self._until_sweep = BATCH

    def claim(self, storage: UntypedStorage) -> list[Ticket]:
        """Those on this memory, oldest first."""
        if self.unsorted:
            self.sort()
        found = self._by_storage.pop(id(storage), ())
        return [(bundle, place) for reference, place in found if (bundle := reference()) is not None]

    def sort(self) -> None:
        # Another thread may be at it too, so a bundle leaves the queue only once it can be found. Twice does no harm.
        unsorted = self.unsorted
        while unsorted:
            with suppress(IndexError, ValueError):
                while unsorted:
                    reference = unsorted[0]
                    if (bundle := reference()) is not None:
                        self._file(reference, bundle)
                    unsorted.remove(reference)
        if self._until_sweep < 0:
            self._sweep()

    def _file(self, reference: ReferenceType[Bundle], bundle: Bundle) -> None:
        if bundle.records is None:
            bundle.records = {}
        for place in range(0, len(bundle), WIDTH):
            self._by_storage.setdefault(id(bundle[place + STORAGE]), []).append((reference, place))
            self._until_sweep -= 1

    def _sweep(self) -> None:
        self._until_sweep = BATCH
        for key, found in list(self._by_storage.items()):
            count = len(found)
            found[:count] = alive = [item for item in found[:count] if item[0]() is not None]
            self._until_sweep += len(alive)  # so that one huge graph is not swept again and again
            if not found:
                self._by_storage.pop(key, None)


TICKETS = Tickets()
"""One for the process, as memory is: a write in a nested session must find the outer session's tickets."""
