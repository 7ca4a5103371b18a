"""Replacing attributes in a way that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

_ABSENT = object()


class Patches(ExitStack):
    def set(self, owner: Any, name: str, value: Any) -> None:
        previous = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.callback(lambda: delattr(owner, name) if previous is _ABSENT else setattr(owner, name, previous))

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """`around` is called with the original, and then the arguments."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        self.set(owner, name, wrapper)
