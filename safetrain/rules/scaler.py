"""GradScaler's order: scale, backward, unscale once, clip, step, and one update."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..findings.finding import Finding
from . import gradient_findings as wording
from .gradients import Ledger, Slot, all_finite, parameters_of
from .sites import Stack, capture

MAX_SKIPS = 50
"""Halving takes the default scale below 1e-10 in this many steps."""
_FUSED_CHECK_PERIOD = 25
_SCALED = "safetrain_scaled"
_SEARCH_LIMIT = 64


def _source(slot: Slot) -> Stack | None:
    return None if slot.source is None else slot.source.stack


def still_scaled(slots: Iterable[Slot]) -> list[Slot]:
    return [slot for slot in slots if slot.scaled and slot.unscaled is None and slot.parameter.grad is not None]


class ScalerRules:
    """The methods that take `original` stand in for GradScaler's."""

    def __init__(self, ledger: Ledger, stop: Callable[[Finding], None]) -> None:
        self.ledger, self.stop = ledger, stop
        self.root: nn.Module | None = None
        self.owner: Callable[[list[Tensor]], None] | None = None
        """Unscales the given parameters. Whoever sets it also skips overflowed steps and updates the scale."""
        self._scaler: Any = None
        self.in_use = False
        self._stepping = self._checked_since_update = False
        self._scale_read: float | None = None
        self._skips: dict[int, int] = {}

    def scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        if scaler.is_enabled():
            self.in_use, self._scaler = True, scaler
            for tensor in scaled if isinstance(scaled, list | tuple) else [scaled]:
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.grad_fn.metadata[_SCALED] = True  # type: ignore[index]
        return scaled

    def is_scaled(self, roots: Sequence[Any], seeds: Sequence[Tensor | None]) -> bool | None:
        if not self.in_use:
            return False
        frontier = [getattr(root, "grad_fn", None) for root in roots]
        for node in frontier:  # the scaled loss may have been divided or summed since
            if node is not None and _SCALED in node.metadata:
                return True
            if node is not None and len(frontier) < _SEARCH_LIMIT:
                frontier += [child for child, _ in node.next_functions]
        # The scale may arrive in the seed, in a number read from the scaler, or in cached gradients of activations.
        latest = self.ledger.latest
        relayed = latest is not None and latest.scaled is not False and latest.accumulates and not latest.reach
        if relayed or any(seed is not None and (seed.numel() > 1 or seed.item() != 1) for seed in seeds):
            return None
        return None if self._scale_read is not None and self._multiplied_by_scale(roots[0]) else False

    def _multiplied_by_scale(self, loss: Any) -> bool:
        node = getattr(loss, "grad_fn", None)
        factor = getattr(node, "_saved_other", None) if node is not None and node.name().startswith("Mul") else None
        return factor is not None and torch.as_tensor(factor).flatten()[0].item() == self._scale_read

    def get_scale(self, original: Callable[..., float], scaler: Any) -> float:
        self._scale_read = original(scaler)
        return self._scale_read

    def _fault_in_unscaling(self, slots: list[Slot], here: Stack) -> Finding | None:
        for slot in slots:
            if slot.spoiled is not None:
                return slot.spoiled()
            if slot.unscaled is not None and (slot.applied is None or len(slot.books) > 1):
                return wording.unscaled_twice(here, slot.unscaled)
            if slot.scaled is False and (slot.source is not None or slot.edited):
                origin = slot.source or self.ledger.latest
                return wording.backward_bypassed(origin.stack if origin else None, here)
        return None

    def _unscaling(self, optimizer: Any, action: Callable[[], Any]) -> Any:
        here, slots = capture(), self.ledger.slots(parameters_of(optimizer))
        self.ledger.refresh(slots)
        if finding := self._fault_in_unscaling(slots, here):
            self.stop(finding)
        result = action()
        self._checked_since_update = True
        for slot in slots:
            if slot.parameter.grad is not None:
                slot.unscaled, slot.last_unscale = here, (self.ledger.latest, here)
                slot.observe(slot.parameter.grad)
        return result

    def unscale(self, original: Callable[..., None], scaler: Any, optimizer: Any) -> None:
        if scaler.is_enabled():
            self._unscaling(optimizer, partial(original, scaler, optimizer))

    def step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        here, book = capture(), self.ledger.book(optimizer)
        if finding := self.ledger.fault_in_step(optimizer, here, self.root):  # also when the step is skipped
            self.stop(finding)
        fused = getattr(optimizer, "_step_supports_amp_scaling", False)
        if fused and scaler._per_optimizer_states[id(optimizer)]["stage"].name == "READY":
            self._unscaling(optimizer, lambda: None)  # the kernel will do it
        updates, self._stepping = book.updates, True
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        finally:
            self._stepping = False
        skipped = book.updates == updates
        if skipped:
            self.ledger.after_update(optimizer, here, None)
        elif fused and (self._skips.get(id(book)) or book.updates % _FUSED_CHECK_PERIOD == 0):  # reading it waits
            skipped = any(flag.item() for flag in scaler._found_inf_per_device(optimizer).values())
        self.count_skip(optimizer, scaler, skipped, here)
        return result

    def count_skip(
        self, optimizer: Any, scaler: Any, skipped: bool, step: Stack, cause: Callable[[], str | None] = lambda: None
    ) -> None:
        book = self.ledger.book(optimizer)
        count = self._skips[id(book)] = self._skips.get(id(book), 0) + 1 if skipped else 0
        if count >= MAX_SKIPS and (scale := scaler.get_scale()) <= 1:
            broken = [slot.parameter for slot in book.slots if not all_finite([slot])]
            reason = cause() or f"the gradient is not finite for {wording.names_of(broken, self.root)}"
            self.stop(wording.always_skipped(step, count, scale, reason))

    def update(self, original: Callable[..., None], scaler: Any, new_scale: Any = None) -> None:
        if scaler.is_enabled() and self.owner is None:
            slots = self.ledger.slots()
            self.ledger.refresh(slots)
            pending = [slot for slot in still_scaled(slots) if slot.applied is None and not slot.edited]
            here = capture()
            for slot in pending:
                slot.spoiled = slot.spoiled or partial(wording.scale_updated_early, here, _source(slot))
            if pending and not self._checked_since_update and new_scale is None:  # torch raises, and names no cause
                self.stop(wording.scale_updated_early(here, _source(pending[0])))
            self._checked_since_update, self._scale_read = False, None
        original(scaler, new_scale)

    def clip(self, original: Callable[..., Any], parameters: Any, limit: float, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        slots = self.ledger.slots(parameters)
        self.ledger.refresh(slots)
        scaled = [slot for slot in still_scaled(slots) if not slot.edited] if self.in_use else []
        # An infinite limit only measures the norm, and a limit times `get_scale()` is in the gradients' own units.
        deliberate = math.isinf(limit) or (self._scale_read is not None and limit >= self._scale_read / 100 > 1)
        wholly_scaled = len(scaled) == sum(slot.parameter.grad is not None for slot in slots)
        if scaled and not deliberate and wholly_scaled and self.owner is not None:
            self.owner(parameters)
            if args and isinstance(args[0], Tensor):  # the norm, which is also what the caller gets back
                args[0].div_(self._scaler.get_scale())
        elif scaled and not deliberate:
            here = capture()
            for slot in scaled:
                slot.spoiled = slot.spoiled or partial(wording.clipped_scaled, here, _source(slot))
        result = original(parameters, limit, *args, **kwargs)
        for slot in slots:
            if slot.parameter.grad is not None:
                slot.observe(slot.parameter.grad)
        return result

    def clamped(self, tensor: Tensor) -> None:
        """Clipping by hand, as in `parameter.grad.clamp_(-1, 1)`."""
        if not self.in_use or self._scale_read is not None or tensor.layout != torch.strided:
            return
        for slot in still_scaled(self.ledger.slots()):
            gradient: Any = slot.parameter.grad
            untouched = not slot.edited and gradient._version == slot.version
            if untouched and not gradient.is_sparse and gradient.untyped_storage() is tensor.untyped_storage():
                slot.spoiled = slot.spoiled or partial(wording.clipped_scaled, capture(), _source(slot))

    def fault_in_step(self, optimizer: Any, step: Stack) -> Finding | None:
        """For a step that does not go through a scaler."""
        if self._stepping or not self.in_use:
            return None
        slots = self.ledger.book(optimizer).slots
        if scaled := [slot for slot in still_scaled(slots) if not slot.edited]:
            return wording.step_bypassed(step, _source(scaled[0]))
        unscaled = [slot for slot in slots if slot.unscaled is not None]
        if unscaled and self.owner is None and not all_finite(unscaled):
            return wording.step_bypassed(step, _source(unscaled[0]), overflowed=True)
        return None
