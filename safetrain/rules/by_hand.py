"""Gradients that are never cleared, in a program that has no optimizer and updates its weights itself."""

from collections.abc import Iterable

from torch import Tensor

from .records import watchers_of
from .sites import Stack


def before_backward(leaves: Iterable[Tensor], backward: Stack) -> None:
    """Mark each weight whose gradient is as the last backward left it, although the weight has been written since."""
    for leaf in leaves:
        if (watchers := watchers_of(leaf, create=True)) is None:
            continue
        gradient = leaf.grad
        if gradient is None or (id(gradient), gradient._version) != watchers.gradient or not gradient.any():
            watchers.reused = None
        elif watchers.written:
            watchers.reused = backward
        watchers.written = False


def after_backward(leaves: Iterable[Tensor]) -> None:
    for leaf in leaves:
        if (watchers := watchers_of(leaf, create=True)) is not None and leaf.grad is not None:
            watchers.gradient = id(leaf.grad), leaf.grad._version
