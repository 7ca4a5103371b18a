"""Where each `.grad` came from, and whether a step may use it.

Nothing is hooked per parameter: a gradient's identity and version, before and after a backward, tell what it touched.
A fault marks the gradient as spoiled, and is reported only if a step then uses that gradient.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary, WeakValueDictionary, ref

import torch
from torch import Tensor, nn

from ..findings.finding import Finding
from . import gradient_findings as wording
from .patches import Patches
from .readers import notice_first_read
from .records import Update
from .sites import Stack

PATIENCE = 10
"""Discarding one batch's gradients can be deliberate. At the first update, or this often in a row, it is not."""
OPENING_BACKWARDS = 256


@dataclass(eq=False)
class Backward:
    stack: Stack
    accumulates: bool
    """False for `autograd.grad`."""
    scaled: bool | None = False
    """None where that cannot be known."""
    averaged: bool = False
    reach: set[int] = field(default_factory=set)
    """The books of the optimizers whose parameters got gradient."""
    used_by: Stack | None = None
    window: frozenset[Stack] = frozenset()
    """The earlier backward calls whose gradients this one added to before any step."""
    read: bool = False
    """Whether the program looked at its gradients. Known only where that decides a finding."""


class Slot:
    """One parameter's gradient. Class attributes are the state of a gradient that is None."""

    seen: ReferenceType[Tensor] | None = None
    version = 0
    source: Backward | None = None
    accumulated = False
    edited = False
    applied: Stack | None = None
    zeroed: Stack | None = None
    scaled: bool | None = False
    unscaled: Stack | None = None
    spoiled: Callable[[], Finding] | None = None

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.books: set[int] = set()
        self.update: Update | None = None
        self.last_unscale: tuple[Backward | None, Stack] | None = None

    def reset(self) -> None:
        self.__dict__ = {
            "parameter": self.parameter,
            "books": self.books,
            "update": self.update,
            "last_unscale": self.last_unscale,
        }

    def observe(self, gradient: Tensor) -> None:
        self.seen, self.version = ref(gradient), gradient._version


@dataclass(eq=False)
class Book:
    """One optimizer's parameters."""

    slots: list[Slot] = field(default_factory=list)
    parameters: list[Tensor] = field(default_factory=list)
    updates: int = 0
    discarded: tuple[Backward, Stack | None] | None = None
    discards_in_a_row: int = 0

    def covers(self, optimizer: Any) -> bool:
        return len(self.slots) == sum(len(group["params"]) for group in optimizer.param_groups)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _flags(test: Callable[[Tensor], Tensor], slots: list[Slot]) -> list[bool]:
    """One answer for each gradient, with a single wait for the device."""
    gradients: list[Any] = [slot.parameter.grad for slot in slots]
    answers = [test(gradient._values() if gradient.is_sparse else gradient.detach()) for gradient in gradients]
    return torch.stack([answer.to(answers[0].device) for answer in answers]).tolist() if answers else []


def all_finite(slots: list[Slot]) -> bool:
    return all(_flags(lambda gradient: gradient.isfinite().all(), [s for s in slots if s.parameter.grad is not None]))


def _moves_without_gradient(group: dict[str, Any]) -> bool:
    return any(group.get(key) for key in ("momentum", "weight_decay", "lambd")) or bool((group.get("betas") or [0])[0])


class Ledger:
    def __init__(self) -> None:
        self.books: WeakKeyDictionary[Any, Book] = WeakKeyDictionary()
        self._slots: WeakValueDictionary[int, Slot] = WeakValueDictionary()
        self.latest: Backward | None = None
        """The last backward or `autograd.grad`, from which a gradient assigned by hand presumably came."""
        self.carries_gradients = False
        """Whether the program has ever edited a gradient by hand, and then let a backward add to it."""
        self.catch_up: Callable[[], None] = lambda: None
        """Called before any slot is handed out."""
        self.listening = Patches()
        self._backwards = 0

    def book(self, optimizer: Any) -> Book:
        self.catch_up()
        book = self.books.get(optimizer) or self.books.setdefault(optimizer, Book())
        if not book.covers(optimizer):
            book.parameters = parameters_of(optimizer)
            book.slots = [self._slots.setdefault(id(item), Slot(item)) for item in book.parameters]
            for slot in book.slots:
                slot.books.add(id(book))
        return book

    def slots(self, parameters: Iterable[Tensor] | None = None) -> list[Slot]:
        self.catch_up()
        if parameters is None:
            books = [self.book(optimizer) for optimizer in list(self.books)]
            return books[0].slots if len(books) == 1 else list({id(s): s for b in books for s in b.slots}.values())
        return [slot for parameter in parameters if (slot := self._slots.get(id(parameter))) is not None]

    def last_update(self, parameter: Tensor) -> Update | None:
        slot = self._slots.get(id(parameter))
        return None if slot is None else slot.update

    def refresh(self, slots: list[Slot], before_backward: bool = False) -> None:
        """Take in what the program did to the gradients by hand."""
        doubtful, vanished = [], []
        for slot in slots:
            gradient = slot.parameter.grad
            if gradient is None:
                if slot.seen is not None:
                    vanished.append(slot)
                continue
            if slot.seen is None or slot.seen() is not gradient:
                slot.reset()
                slot.edited, slot.scaled = True, None if self.latest is None else self.latest.scaled
                if slot.last_unscale is not None and slot.last_unscale[0] is self.latest:  # made from unscaled ones
                    slot.unscaled = slot.last_unscale[1]
                slot.observe(gradient)
            elif gradient._version != slot.version:
                if before_backward or slot.source is None or slot.applied:
                    doubtful.append(slot)
                slot.edited, slot.applied, slot.version = True, None, gradient._version
            elif before_backward and slot.source and (slot.applied or slot.unscaled or slot.source.used_by):
                doubtful.append(slot)  # `.grad.data.zero_()` leaves no mark but the values
        zeroed = [slot for slot, nonzero in zip(doubtful, _flags(torch.any, doubtful)) if not nonzero]
        if vanished or zeroed:
            self.before_clear(vanished + zeroed, None)
            self.after_clear(vanished + zeroed, None)

    def before_clear(self, slots: list[Slot], stack: Stack | None) -> None:
        self.listening.close()
        unused = [slot for slot in slots if slot.source is not None and slot.source.used_by is None]
        if not unused:
            return
        for book in self.books.values():
            own = [slot for slot in unused if id(book) in slot.books]
            decisive = not book.updates or book.discards_in_a_row >= PATIENCE - 1
            if own and (not decisive or all_finite(own)):
                book.discarded = (own[0].source, stack)  # type: ignore[assignment]

    def after_clear(self, slots: list[Slot], stack: Stack | None) -> None:
        for slot in slots:
            if slot.seen is not None:
                slot.reset()
            if (gradient := slot.parameter.grad) is not None:
                slot.zeroed = stack or Stack(())
                slot.observe(gradient)

    def touched(self, slots: list[Slot]) -> list[Slot]:
        """The slots whose gradient changed since it was last observed."""
        return [
            slot
            for slot in slots
            if (gradient := slot.parameter.grad) is not None
            and (slot.seen is None or slot.seen() is not gradient or gradient._version != slot.version)
        ]

    def after_backward(self, slots: list[Slot], backward: Backward) -> None:
        touched = self.touched(slots)
        backward.reach = backward.reach.union(*[slot.books for slot in touched])
        self._listen_for_reads(backward)
        for earlier in {slot.source for slot in touched}:
            if earlier is not None and earlier.used_by is None:
                backward.window |= {*earlier.window, earlier.stack}
        for slot in touched:
            self.carries_gradients |= slot.edited
            if slot.source is not None:
                slot.accumulated = True
                slot.spoiled = slot.spoiled or self._fault_in_adding(slot, slot.source, backward)
                slot.applied = slot.unscaled = None
            slot.source, slot.scaled = backward, backward.scaled
            slot.observe(slot.parameter.grad)  # type: ignore[arg-type]

    def _listen_for_reads(self, backward: Backward) -> None:
        self.listening.close()
        self._backwards += 1
        opening = self._backwards <= OPENING_BACKWARDS
        if any(book.discards_in_a_row or (opening and not book.updates) for book in self.books.values()):
            notice_first_read(self.listening, partial(setattr, backward, "read", True))

    @staticmethod
    def _fault_in_adding(slot: Slot, earlier: Backward, backward: Backward) -> Callable[[], Finding] | None:
        if slot.applied is not None:
            return partial(wording.never_cleared, slot.applied, backward.stack)
        # Another optimizer has used the earlier loss, and this is not the same loss again, nor a third party's.
        repeated = (
            backward.stack == earlier.stack or backward.stack in earlier.window
        ) and backward.reach == earlier.reach
        if earlier.used_by is not None and backward.reach <= earlier.reach and not repeated:
            return partial(wording.leaked, earlier.stack, earlier.used_by, backward.stack)
        if slot.unscaled is not None:
            return partial(wording.unscaled_early, slot.unscaled, backward.stack)
        if slot.scaled is not None and backward.scaled is not None and slot.scaled != backward.scaled:
            return partial(wording.backward_bypassed, (earlier if backward.scaled else backward).stack, None)
        return None

    def fault_in_step(self, optimizer: Any, step: Stack, root: nn.Module | None) -> Finding | None:
        book = self.book(optimizer)
        self.refresh(book.slots)
        fresh: list[Slot] = []
        rest: list[Slot] = []
        for slot in book.slots:
            if slot.seen is not None:
                if slot.spoiled is not None:
                    return slot.spoiled()
                (fresh if slot.edited or (slot.source is not None and slot.applied is None) else rest).append(slot)
        if finding := self._discarded_too_often(book, fresh, step):
            return finding
        if not rest:
            return None
        # A shared parameter may be stepped by each of its optimizers, and a whole step may be repeated on purpose.
        stale = [slot for slot in rest if slot.applied is not None and len(slot.books) == 1 and fresh]
        for slot, nonzero in zip(stale, _flags(torch.any, stale)):
            if nonzero:
                return wording.never_cleared(step, None)
            slot.source, slot.zeroed = None, Stack(())
        drifting = {
            id(p) for group in optimizer.param_groups if _moves_without_gradient(group) for p in group["params"]
        }
        idle = [slot for slot in rest if slot.source is None and slot.zeroed and id(slot.parameter) in drifting]
        idle = [slot for slot, nonzero in zip(idle, _flags(torch.any, idle)) if not nonzero]
        return wording.idle_moved(idle[0].zeroed, step, [slot.parameter for slot in idle], root) if idle else None

    @staticmethod
    def _discarded_too_often(book: Book, fresh: list[Slot], step: Stack) -> Finding | None:
        discarded, book.discarded = book.discarded, None
        if discarded is None or discarded[0].used_by is not None:
            book.discards_in_a_row = 0
            return None
        lost, clear = discarded
        # With gradients at hand, it is the clear inside an accumulation loop, which keeps only the last batch.
        if any(
            lost.read or slot.edited or slot.accumulated or slot.source is None or slot.source.stack != lost.stack
            for slot in fresh
        ):
            book.discards_in_a_row = 0
            return None
        book.discards_in_a_row += 1
        if book.updates and book.discards_in_a_row < PATIENCE:
            return None
        return wording.cleared_early(lost.stack, clear, step)

    def after_update(self, optimizer: Any, step: Stack, update: Update | None) -> None:
        """`update` is None for a step that was skipped: its gradients count as used all the same."""
        book = self.book(optimizer)
        book.updates += self.mark_applied(book.slots, step, update)

    @staticmethod
    def mark_applied(slots: list[Slot], step: Stack, update: Update | None) -> bool:
        used = False
        for slot in slots:
            if (gradient := slot.parameter.grad) is not None:
                used, slot.applied, slot.edited, slot.update = True, step, False, update or slot.update
                slot.observe(gradient)
            if slot.source is not None:
                slot.source.used_by = step
        return used
