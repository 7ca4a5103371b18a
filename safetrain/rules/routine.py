"""The usual order, at no cost for each parameter: one optimizer, and clear, one backward, step.

No rule can object to that order, so the ledger is not kept up. It is brought up to date when anything else happens.
"""

from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any
from weakref import ReferenceType, ref

from torch import Tensor

from .gradients import Backward, Book, Ledger
from .records import Update
from .sites import Stack

_gradient = attrgetter("grad")


def _have_gradients(book: Book) -> Any:
    return map(is_not, map(_gradient, book.parameters), repeat(None))


class Routine:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._book: ReferenceType[Book] | None = None
        self._step: Stack | None = None
        self.backward: Backward | None = None
        ledger.catch_up = self.leave

    @property
    def awaits_step(self) -> bool:
        return self.backward is not None and self._step is None

    @property
    def is_on(self) -> bool:
        return self._book is not None

    def begin_if_clear(self) -> bool:
        """For just after a clear. A ledger that was kept must have taken that in."""
        ledger = self._ledger
        if len(ledger.books) != 1 or ledger.carries_gradients:
            return False
        ((optimizer, book),) = ledger.books.items()
        settled = book.updates > 1 and book.discarded is None and not book.discards_in_a_row
        if not (settled and book.covers(optimizer)) or any(_have_gradients(book)):
            return False
        self._book, self.backward, self._step = ref(book), None, None
        return True

    def takes_backward(self) -> bool:
        return self.is_on and not self.awaits_step and (self.backward is None or self.begin_if_clear())

    def takes_step(self, optimizer: Any) -> bool:
        book = self._ledger.books.get(optimizer)
        return self.awaits_step and book is not None and book.covers(optimizer)

    def after_update(self, optimizer: Any, update: Update) -> list[Tensor]:
        """The parameters that were stepped."""
        assert self.backward is not None
        book = self._ledger.books[optimizer]
        stepped = list(_have_gradients(book))
        for slot in compress(book.slots, stepped):
            slot.update = update
        book.updates += any(stepped)
        self._step = update.stack
        return list(compress(book.parameters, stepped))

    def leave(self) -> None:
        book, backward, step = self._book and self._book(), self.backward, self._step
        self._book = self.backward = self._step = None
        if book and backward is not None:
            self._ledger.after_backward(book.slots, backward)
            if step is not None:
                self._ledger.mark_applied(book.slots, step, None)
