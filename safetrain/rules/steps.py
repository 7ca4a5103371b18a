"""Turning any optimizer's `step` into two moments: just before the weights change, and just after."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .internals import outside_compile
from .patches import Patches

_WRAPPER = Optimizer.profile_hook_step(print).__code__


def _running_steps() -> int:
    count = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        count += frame.f_code is _WRAPPER
        frame = frame.f_back
    return count


class StepHooks:
    """With a closure, the first moment comes when the closure returns. A step inside a step is part of it."""

    def __init__(self, before: Callable[[Optimizer], None], after: Callable[[Optimizer], None]) -> None:
        self._before, self._after = before, after
        self._updating: Optimizer | None = None
        self._depth = self._updating_depth = 0

    def install(self, patches: Patches) -> None:
        patches.callback(register_optimizer_step_pre_hook(outside_compile(self._enter)).remove)
        patches.callback(register_optimizer_step_post_hook(outside_compile(self._exit)).remove)

    def _begin(self, optimizer: Optimizer) -> None:
        self._before(optimizer)
        self._updating, self._updating_depth = optimizer, self._depth

    def _end(self) -> None:
        optimizer, self._updating = self._updating, None
        if optimizer is not None:
            self._after(optimizer)

    def _enter(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An exception skips `_exit`, so a depth is believed only if the stack bears it out.
        self._depth = max(1, _running_steps()) if self._depth else 1
        if self._depth > 1 and self._updating is not None:
            return None
        self._updating = None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._begin(optimizer)
            return None

        def observed(*closure_args: Any, **closure_kwargs: Any) -> Any:
            self._end()  # LBFGS has moved the weights since its last call
            loss = closure(*closure_args, **closure_kwargs)
            self._begin(optimizer)
            return loss

        if "closure" in kwargs:
            return args, {**kwargs, "closure": observed}
        return (args[0], observed, *args[2:]), kwargs

    def _exit(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if self._depth <= self._updating_depth:
            self._end()
        self._depth = max(0, self._depth - 1)
