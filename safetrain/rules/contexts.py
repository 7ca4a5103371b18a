"""Tensors that a custom Function keeps as attributes of `ctx`, where autograd checks no version.

Only a write that autograd records counts. Any other may be the Function's own way to pass something to its backward.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import ref

from torch import Tensor

from .records import Record, Watchers, Write, faithful_copy, watchers_of
from .sites import Stack

Verify = Callable[[Record, Tensor], Any]


def note(context: Any, name: str, tensor: Tensor, stack: Stack) -> None:
    if (watchers := watchers_of(tensor, create=True)) is not None and not watchers.weight:
        alive = [item for item in watchers.contexts if item[0]() is not None]
        watchers.contexts = (*alive, (ref(context), name, stack))


def preserve(watchers: Watchers, write: Write, verify: Verify) -> None:
    """Give each context a copy, and have `verify` called if its backward runs."""
    contexts, watchers.contexts = watchers.contexts, ()
    for reference, name, stack in contexts:
        context: Any = reference()
        if isinstance(tensor := getattr(context, name, None), Tensor) and watchers_of(tensor) is watchers:
            record = Record()
            record.stack, record.frame = stack, next(iter(stack.frames), None)
            record.copy, record.write = faithful_copy(tensor), write
            with suppress(RuntimeError):  # a Function that was applied without grad has no node
                context.register_prehook(partial(_before_backward, verify, record, tensor.detach()))
                vars(context)[name] = record.copy.requires_grad_(tensor.requires_grad)


def _before_backward(verify: Verify, record: Record, current: Tensor, gradients: Any) -> None:
    verify(record, current)
