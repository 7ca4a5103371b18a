"""Seeing each write just before it happens, at no cost to the operators that do not write.

A Python kernel goes in front of autograd's for each writing operator. It reaches every thread, `.data` and the inside
of composite operators, moves no memory, and is invisible to `torch.compile`.
"""

from collections.abc import Callable
from functools import partial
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


def _write_kernel(operator: Operator, key: str, listener: WriteListener) -> Callable[..., Any]:
    name, written, tensors = operator
    original, before = internals.current_kernel(name, key), listener.before_write

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        token = None
        for place in written:
            target = args[place] if type(place) is int and place < len(args) else kwargs.get(place)  # type: ignore[call-overload]
            if type(target) is list:
                for item in target:
                    token = before(item, name) or token
            elif target is not None:
                token = before(target, name) or token
        try:
            for position in tensors:
                if not isinstance(args[position], Tensor):
                    return internals.call_with_numbers(operator, args, kwargs)
            return original(keys, *args, **kwargs)
        finally:
            if token is not None:
                listener.after_write(token)

    return kernel


def _split_kernel(name: str, key: str, listener: WriteListener) -> Callable[..., Any]:
    original = internals.current_kernel(name, key)

    @never_compiled
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        pieces = original(keys, *args, **kwargs)
        if pieces and pieces[0].requires_grad:
            return listener.after_split(args[0], pieces, name)
        return pieces

    return kernel


def _collective(listener: WriteListener, name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Not a kernel: one would hold the interpreter's lock while the backend's threads wait for it."""
    for target in tree_leaves(args[1:2]):
        if isinstance(target, Tensor):
            listener.after_write(listener.before_write(target, f"c10d::{name}"))
    return original(*args, **kwargs)


def intercept_writes(listener: WriteListener, patches: Patches) -> None:
    library = torch.library.Library("aten", "IMPL")
    patches.callback(internals.unregister, library)
    for key in internals.autograd_keys():
        kernels = {op.name: _write_kernel(op, key, listener) for op in internals.writing_operators()}
        kernels |= {name: _split_kernel(name, key, listener) for name in internals.SPLITS}
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=True)
    for owner, name in internals.writing_collectives():
        patches.wrap(owner, name, partial(_collective, listener, name))
