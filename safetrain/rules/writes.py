"""Seeing each write just before it happens, at no cost to the operators that do not write.

A Python kernel goes in front of autograd's for each writing operator. It reaches every thread, `.data` and the inside
of composite operators, moves no memory, and is invisible to `torch.compile`.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from . import internals
from .internals import Operator, never_compiled
from .patches import Patches


class WriteListener(Protocol):
    def before_write(self, tensor: Tensor, operator: str) -> Any:
        """Whatever is returned, other than None, goes to `after_write`."""

    def after_write(self, token: Any) -> None: ...

    def after_split(self, source: Tensor, pieces: list[Tensor], operator: str) -> list[Tensor]: ...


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
        self._library: torch.library.Library | None = None

    def switch(self, on: bool, only: frozenset[str] | None) -> None:
        if on and self._library is None:
            self._library = torch.library.Library("aten", "IMPL")
            for name, key, kernel in self._kernels:
                if only is None or name in only:
                    self._library.impl(name, kernel, key, with_keyset=True)
        elif not on and self._library is not None:
            internals.unregister(self._library)
            self._library = None


class WriteInterceptor:
    listener: WriteListener

    def __init__(self) -> None:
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
        self._only = only
        patches.callback(self._switch, False)
        self._switch(True)
        for owner, name in internals.writing_collectives():
            patches.wrap(owner, name, partial(_collective, listener, name))
        for direction, change in (("increment", 1), ("decrement", -1)):
            for owner, name in internals.transform_boundaries(direction):
                patches.wrap(owner, name, partial(self._cross_transform, change))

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
