"""Seeing each write just before it happens, at no cost to the operators that do not write.

A Python kernel goes in front of autograd's for each writing operator. It reaches every thread, `.data` and the inside
of composite operators, moves no memory, and is invisible to `torch.compile`.
"""

import threading
import time
from collections.abc import Callable
from functools import cache, partial
from threading import get_ident
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import internals
from .internals import Operator, in_backward, never_compiled
from .patches import Patches

GRACE_SECONDS = 1.0
"""A withdrawn kernel is freed at the first withdrawal that comes at least this much later."""


class WriteListener(Protocol):
    def before_write(self, tensor: Tensor, operator: str) -> Any:
        """Whatever is returned, other than None, goes to `after_write`."""

    def after_write(self, token: Any) -> None: ...

    def after_split(self, source: Tensor, pieces: list[Tensor], operator: str) -> list[Tensor]: ...


class _Nobody:
    """Listens for a thread that is still inside a kernel after it was withdrawn."""

    def before_write(self, tensor: Tensor, operator: str) -> Any:
        return None

    def after_write(self, token: Any) -> None:
        pass

    def after_split(self, source: Tensor, pieces: list[Tensor], operator: str) -> list[Tensor]:
        return pieces


def _write_kernel(operator: Operator, key: str, owner: "WriteInterceptor") -> Callable[..., Any]:
    name, written, tensors = operator
    original, with_numbers = internals.current_kernel(name, key), internals.kernel_for_numbers(operator)
    untouched = internals.has_untouched_memory
    writes_itself = written == (0,) and "clamp" not in name and not name.startswith("aten::_")

    def announce(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = None
        for place in written:
            target = args[place] if type(place) is int and place < len(args) else kwargs.get(place)  # type: ignore[arg-type]
            for item in target if type(target) is list else () if target is None else (target,):
                token = owner.listener.before_write(item, name) or token
        return token

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if get_ident() != owner.thread and not in_backward():
            owner.note_other_thread()
        # Nothing has saved such a tensor. Not asking for its storage also lets autograd go on summing gradients in it.
        unsaved, has_number = writes_itself and untouched(args[0]), False
        for position in tensors:
            unsaved &= args[position] is not args[0]
            has_number |= not isinstance(args[position], Tensor)
        token = None if unsaved else announce(args, kwargs)
        try:
            return with_numbers(*args, **kwargs) if has_number else original(keys, *args, **kwargs)
        finally:
            if token is not None:
                owner.listener.after_write(token)

    return kernel


def _split_kernel(name: str, key: str, owner: "WriteInterceptor") -> Callable[..., Any]:
    original = internals.current_kernel(name, key)

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = original(keys, *args, **kwargs)
        if pieces and pieces[0].requires_grad:
            return owner.listener.after_split(args[0], pieces, name)
        return pieces

    return kernel


def _collective(listener: WriteListener, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Not a kernel: one would hold the interpreter's lock while the backend's threads wait for it."""
    for target in tree_leaves(args[1:2]):
        if isinstance(target, Tensor):
            listener.after_write(listener.before_write(target, f"c10d::{name}"))
    return original(*args, **kwargs)


class _Kernels:
    """Kernels that can be registered and withdrawn again and again."""

    def __init__(self, kernels: list[tuple[str, str, Callable[..., Any]]]) -> None:
        self._kernels = kernels
        self._registered = kernels[:0]
        self._library: torch.library.Library | None = None
        self._withdrawn: list[tuple[float, list[Any]]] = []

    def switch(self, on: bool, only: frozenset[str] | None) -> None:
        if on and self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            self._registered = [item for item in self._kernels if only is None or item[0] in only]
            for name, key, kernel in self._registered:
                self._library.impl(name, kernel, key, with_keyset=True)
        elif not on and self._library is not None:
            # Another thread may be inside one of them, waiting for the interpreter's lock, and torch would free it.
            now = time.monotonic()
            self._withdrawn = [item for item in self._withdrawn if now - item[0] < GRACE_SECONDS]
            self._withdrawn.append((now, internals.hold_kernels(self._registered)))
            internals.unregister(self._library)
            self._library = None


class WriteInterceptor:
    listener: WriteListener = _Nobody()

    def __init__(self) -> None:
        self.thread = get_ident()
        self.other_threads_write = False
        """torch's table of kernels has no lock, so it had better not change while another thread may read it."""
        kernels: dict[bool, list[Any]] = {False: [], True: []}
        for key in internals.autograd_keys():
            for operator in internals.writing_operators():
                kernel = _write_kernel(operator, key, self)
                kernels[internals.takes_numbers(operator)].append((operator.name, key, kernel))
            kernels[False] += [(name, key, _split_kernel(name, key, self)) for name in internals.SPLITS]
        self._most, self._taking_numbers = _Kernels(kernels[False]), _Kernels(kernels[True])
        self._on, self._transforms = False, 0
        self._only: frozenset[str] | None = None

    def install(self, listener: WriteListener, patches: Patches, only: frozenset[str] | None) -> None:
        patches.set(self, "listener", listener)
        self._only, self.thread, self.other_threads_write = only, get_ident(), False
        patches.callback(self._switch, False)
        self._switch(True)
        for owner, name in internals.writing_collectives():
            patches.wrap(owner, name, partial(_collective, listener, name))
        for direction, change in (("increment", 1), ("decrement", -1)):
            for owner, name in internals.transform_boundaries(direction):
                patches.wrap(owner, name, partial(self._cross_transform, change))

    def note_other_thread(self) -> None:
        """The threads of autograd and of process groups write only while their caller waits."""
        self.other_threads_write = self.other_threads_write or any(
            thread.ident == get_ident() and not isinstance(thread, threading._DummyThread)
            for thread in threading.enumerate()
        )

    def _switch(self, on: bool) -> None:
        self._on = on
        self._most.switch(on, self._only)
        self._taking_numbers.switch(on and self._transforms <= 0, self._only)

    def _cross_transform(self, change: int, original: Callable[[], int]) -> int:
        """Inside `torch.func.grad`, torch fails to hand a number that stands for a tensor to a Python kernel."""
        self._transforms += change
        self._switch(self._on)
        return original()


@cache
def interceptor() -> WriteInterceptor:
    """One for the process, since it must find autograd's own kernels in place when it is built."""
    return WriteInterceptor()
