"""Lightning's optimizer step, put in order: unscale each gradient once, clip, step, and update the scale once.

The Trainer keeps its own precision plugin, so the scaler and its key in checkpoints are the stock ones.
"""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import MixedPrecision, Precision
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from ..rules import health
from ..rules.gradients import parameters_of
from ..rules.patches import Patches
from ..rules.scaler import still_scaled
from ..rules.session import Session
from ..rules.sites import capture

MAX_NON_FINITE_STEPS = 10


class _NotFinite(Exception):
    """Leaves `optimizer.step` from inside its closure."""


def raw(optimizer: Any) -> Optimizer:
    return getattr(optimizer, "_optimizer", optimizer)


def _session() -> Session:
    assert Session.active is not None
    return Session.active


class Updates:
    def __init__(self, trainer: Trainer, always_check_gradients: bool) -> None:
        self.trainer, self.plugin = trainer, trainer.precision_plugin
        scaler = self.plugin.scaler if isinstance(self.plugin, MixedPrecision) else None
        self.scaler: Any = scaler if scaler is not None and scaler.is_enabled() else None
        # Another rank's loss shows only in the averaged gradients.
        self.always_check_gradients = always_check_gradients or trainer.world_size > 1
        self.loss_was_not_finite = False
        self.first_non_finite: health.FirstNonFinite | None = None
        self.moved: dict[int, bool] = {}
        """For each optimizer that was stepped in this iteration, whether any of its steps changed the weights."""
        self.skips_in_a_row: dict[int, int] = {}
        self._unscaled: list[SimpleNamespace] = []
        self._overflowed: set[int] = set()

    def install(self, patches: Patches) -> None:
        patches.wrap(self.plugin, "optimizer_step", self._step)
        patches.wrap(self.plugin, "_after_closure", self._after_closure)
        if (
            isinstance(self.plugin, MixedPrecision)
            and type(self.plugin).clip_gradients is MixedPrecision.clip_gradients
        ):
            patches.set(self.plugin, "clip_gradients", self._clip)
        if self.scaler is not None:
            patches.set(self.scaler, "unscale_", lambda optimizer: self.unscale(parameters_of(optimizer)))
            patches.set(self.scaler, "step", lambda optimizer, **kwargs: self._step_by_hand(optimizer, **kwargs))
            patches.set(self.scaler, "update", self._update_by_hand)

    def adopt(self, session: Session) -> None:
        if self.scaler is not None:
            session.scaler.owner, session.scaler.in_use = self.unscale, True

    def unscale(self, parameters: Iterable[Tensor]) -> None:
        if self.scaler is None:
            return
        ledger = _session().ledger
        slots = ledger.slots(parameters)
        ledger.refresh(slots)
        pending = [slot.parameter for slot in slots if slot.parameter.grad is not None and slot.unscaled is None]
        if not pending:
            return
        group = SimpleNamespace(param_groups=[{"params": pending}])  # all that the scaler needs of an optimizer
        self._unscaled.append(group)
        type(self.scaler).unscale_(self.scaler, group)
        overflowed = any(flag.item() for flag in self.scaler._found_inf_per_device(group).values())
        (self._overflowed.update if overflowed else self._overflowed.difference_update)(map(id, pending))

    def _clip(self, optimizer: Optimizer, clip_val: float = 0.0, *args: Any, **kwargs: Any) -> None:
        if clip_val > 0:
            self.unscale(parameters_of(optimizer))
        Precision.clip_gradients(self.plugin, optimizer, clip_val, *args, **kwargs)

    def _after_closure(self, original: Callable[..., None], model: Any, optimizer: Optimizer) -> None:
        original(model, optimizer)  # first, because the user's hook may mend the gradients
        doubt = self.scaler is None and (self.always_check_gradients or self.loss_was_not_finite)
        if doubt and not isinstance(optimizer, LBFGS) and health.broken_gradients(parameters_of(optimizer)):
            raise _NotFinite

    def _step(
        self, original: Callable[..., Any], optimizer: Optimizer, model: Any, closure: Callable[[], Any], **kwargs: Any
    ) -> Any:
        if self.scaler is not None and not isinstance(optimizer, LBFGS):
            result = closure()
            self.unscale(parameters_of(optimizer))
            self.plugin._after_closure(model, optimizer)
            self._step_unscaled(optimizer, **kwargs)
            return result
        try:
            result = original(optimizer, model=model, closure=closure, **kwargs)
        except _NotFinite:
            self._skip_non_finite(optimizer)
            return None
        self.moved[id(optimizer)], self.skips_in_a_row[id(optimizer)] = True, 0
        return result

    def _step_by_hand(self, optimizer: Any, **kwargs: Any) -> None:
        if optimizer is not raw(optimizer):
            optimizer.step(**kwargs)
        else:
            self.unscale(parameters_of(optimizer))
            self._step_unscaled(optimizer, **kwargs)

    def _update_by_hand(self, new_scale: Any = None) -> None:
        if new_scale is not None:
            self._update_scale(new_scale)

    def _step_unscaled(self, optimizer: Optimizer, **kwargs: Any) -> None:
        session, here = _session(), capture()
        with_gradient = [id(parameter) for parameter in parameters_of(optimizer) if parameter.grad is not None]
        overflowed = not self._overflowed.isdisjoint(with_gradient)
        self.moved.setdefault(id(optimizer), False)
        if with_gradient and not overflowed:
            optimizer.step(**kwargs)
            self.moved[id(optimizer)] = True
        else:
            if finding := session.ledger.fault_in_step(optimizer, here, session.root):
                session.raise_finding(finding)
            session.ledger.after_update(optimizer, here, None)
        if with_gradient:
            self.skips_in_a_row[id(optimizer)] = (self.skips_in_a_row.get(id(optimizer), 0) + 1) * overflowed
            first = self.first_non_finite
            session.scaler.count_skip(
                optimizer, self.scaler, overflowed, here, lambda: first.cause() if first else None
            )

    def _skip_non_finite(self, optimizer: Optimizer) -> None:
        session, module = _session(), self.trainer.lightning_module
        session.ledger.after_update(optimizer, capture(), None)
        self.moved.setdefault(id(optimizer), False)
        count = self.skips_in_a_row[id(optimizer)] = self.skips_in_a_row.get(id(optimizer), 0) + 1
        session.report.note("steps whose gradients were not finite were skipped")
        # A rank whose own loss is finite leaves the naming to the rank that can see the cause.
        patience = MAX_NON_FINITE_STEPS + (not self.loss_was_not_finite and self.trainer.world_size > 1)
        if count >= patience:
            broken = [] if self.loss_was_not_finite else health.broken_gradients(parameters_of(optimizer))
            where = health.definition_of(module.training_step)
            session.raise_finding(health.not_finite(where, self.first_non_finite, broken, module, count))

    def end_iteration(self) -> None:
        if self.moved:
            self.loss_was_not_finite = False
        if self._unscaled:
            self._update_scale(None)

    def _update_scale(self, new_scale: Any) -> None:
        """Gradients that another optimizer is still accumulating move to the new scale."""
        ledger = _session().ledger
        slots = ledger.slots()
        ledger.refresh(slots)
        pending = still_scaled(slots)
        before = self.scaler._get_scale_async().clone() if pending else None
        type(self.scaler).update(self.scaler, new_scale)
        self._unscaled.clear()
        if pending and (ratio := float(self.scaler._get_scale_async() / before)) != 1:
            with torch.no_grad():
                for slot in pending:
                    slot.observe(slot.parameter.grad.mul_(ratio))  # type: ignore[union-attr]
