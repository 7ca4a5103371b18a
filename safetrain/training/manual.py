"""`safe_update` and `safe_grad`: manual optimization in calls that cannot be misordered."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from lightning import Trainer
from torch import Tensor, distributed
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..rules import order
from ..rules.gradients import parameters_of
from ..rules.session import Session
from .updates import Updates, raw


def _clear(optimizer: Optimizer) -> None:
    """Not `zero_grad`, which in apex's optimizers takes no argument and may leave zeros."""
    ledger = Session.active.ledger  # type: ignore[union-attr]
    slots = [slot for slot in ledger.book(optimizer).slots if slot.parameter.grad is not None]
    for slot in slots:
        slot.parameter.grad = None
    ledger.after_clear(slots, None)


@torch.no_grad()
def _average_over_ranks(optimizer: Optimizer, device: torch.device) -> None:
    """A parameter that no rank used keeps None; one that only some used gets their sum over the number of all."""
    ledger = Session.active.ledger  # type: ignore[union-attr]
    slots = ledger.book(optimizer).slots
    used = torch.tensor([slot.parameter.grad is not None for slot in slots], dtype=torch.int32, device=device)
    distributed.all_reduce(used)
    slots = [slot for slot, count in zip(slots, used.tolist()) if count]
    gradients: list[Tensor] = []
    for slot in slots:
        gradient = slot.parameter.grad
        slot.parameter.grad = torch.zeros_like(slot.parameter) if gradient is None else gradient.to_dense()
        gradients.append(slot.parameter.grad)
    for dtype in sorted({gradient.dtype for gradient in gradients}, key=str):
        alike = [gradient for gradient in gradients if gradient.dtype == dtype]
        flat = torch.cat([gradient.flatten() for gradient in alike]).div_(distributed.get_world_size())
        distributed.all_reduce(flat)
        for gradient, mean in zip(alike, flat.split([gradient.numel() for gradient in alike])):
            gradient.copy_(mean.view(gradient.shape))
    latest: Any = ledger.latest
    for slot, gradient in zip(slots, gradients):
        slot.source, slot.scaled = slot.source or latest, latest.scaled
        slot.source.averaged = True
        slot.observe(gradient)


class ManualUpdates:
    def __init__(self, trainer: Trainer, updates: Updates) -> None:
        self.trainer, self.updates = trainer, updates
        self._accumulated: Counter[Optimizer] = Counter()
        self._counted_this_batch = False

    def _resolve(self, losses: Mapping[Any, Tensor], accumulate: int) -> dict[Optimizer, Tensor]:
        known = self.trainer.optimizers
        if self.trainer.lightning_module.automatic_optimization:
            raise ValueError("safe_update needs `self.automatic_optimization = False` in the module's __init__")
        if accumulate < 1:
            raise ValueError(f"accumulate must be 1 or more, not {accumulate}")
        if None in losses and len(known) != 1:
            raise ValueError(f"there are {len(known)} optimizers, so safe_update must be told which one to step")
        resolved = {known[0] if optimizer is None else raw(optimizer): loss for optimizer, loss in losses.items()}
        if any(optimizer not in known or isinstance(optimizer, LBFGS) for optimizer in resolved):
            raise ValueError("safe_update takes optimizers from `self.optimizers()` that need no closure")
        holding = {*resolved, *(optimizer for optimizer, count in self._accumulated.items() if count)}
        if len(holding) > 1 and max(Counter(id(p) for item in holding for p in parameters_of(item)).values()) > 1:
            raise ValueError("optimizers that share a parameter cannot hold gradients at the same time")
        return resolved

    def update(
        self,
        losses: Mapping[Any, Tensor],
        clip_norm: float | None,
        clip_value: float | None,
        accumulate: int,
        retain_graph: bool,
    ) -> bool:
        resolved = self._resolve(losses, accumulate)
        for index, (optimizer, loss) in enumerate(resolved.items(), 1):
            if not self._accumulated[optimizer]:
                _clear(optimizer)
            self._backward(
                loss / accumulate if accumulate > 1 else loss, optimizer, retain_graph or index < len(resolved)
            )
            self._accumulated[optimizer] += 1
        due = [item for item in resolved if self._accumulated[item] >= accumulate or self.trainer.is_last_batch]
        return any([self._step(optimizer, clip_norm, clip_value) for optimizer in due])  # noqa: C419 (all must run)

    def _backward(self, loss: Tensor, optimizer: Optimizer, retain_graph: bool) -> None:
        module, plugin = self.trainer.lightning_module, self.trainer.precision_plugin
        own = [parameter for parameter in parameters_of(optimizer) if parameter.requires_grad]
        loss = plugin.pre_backward(loss, module)
        with torch.autocast(module.device.type, enabled=False):
            if len(self.trainer.optimizers) == 1:
                loss.backward(retain_graph=retain_graph)
            elif not order.is_reentrant(order.walk([loss])):
                loss.backward(retain_graph=retain_graph, inputs=own)
            else:  # a reentrant checkpoint refuses `inputs`
                self._backward_setting_aside(loss, {*map(id, own)}, retain_graph)
        plugin.post_backward(loss, module)

    def _backward_setting_aside(self, loss: Tensor, own: set[int], retain_graph: bool) -> None:
        ledger = Session.active.ledger  # type: ignore[union-attr]
        others = [
            (slot, dict(vars(slot)), slot.parameter.grad) for slot in ledger.slots() if id(slot.parameter) not in own
        ]
        for slot, _, _ in others:
            slot.parameter.grad = None
            slot.reset()
        loss.backward(retain_graph=retain_graph)
        for slot, state, gradient in others:
            slot.__dict__, slot.parameter.grad = state, gradient

    def _step(self, optimizer: Optimizer, clip_norm: float | None, clip_value: float | None) -> bool:
        strategy = self.trainer.strategy
        if self.trainer.world_size > 1:
            _average_over_ranks(optimizer, strategy.root_device)
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        self.updates.unscale(parameters)
        if parameters and clip_value is not None:
            torch.nn.utils.clip_grad_value_(parameters, clip_value)
        if parameters and clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(parameters, clip_norm)

        moved_before = self.updates.moved.pop(id(optimizer), False)
        if self._counted_this_batch:
            strategy.optimizer_step(optimizer, lambda: None)
        else:  # Lightning's wrapper is what advances `global_step`
            strategy._lightning_optimizers[self.trainer.optimizers.index(optimizer)].step()
        moved = self.updates.moved[id(optimizer)] and bool(parameters)
        self.updates.moved[id(optimizer)] = moved or moved_before
        self._counted_this_batch, self._accumulated[optimizer] = True, 0
        _clear(optimizer)
        if moved:
            self._schedule(optimizer, "step")
        return moved

    def _schedule(self, optimizer: Optimizer, interval: str) -> None:
        for config in self.trainer.lr_scheduler_configs:
            scheduler = config.scheduler
            if (
                raw(scheduler.optimizer) is optimizer
                and config.interval == interval
                and not isinstance(scheduler, ReduceLROnPlateau)
            ):
                scheduler.step()

    def end_iteration(self) -> None:
        self._counted_this_batch = False
        if self._accumulated and self.trainer.is_last_batch:
            for optimizer in self._accumulated:
                self._schedule(optimizer, "epoch")

    def grad(self, loss: Tensor, inputs: list[Tensor], create_graph: bool) -> tuple[Tensor | None, ...]:
        scaler = self.updates.scaler
        with torch.autocast(loss.device.type, enabled=False):
            scaled = loss if scaler is None else scaler.scale(loss)
            gradients = torch.autograd.grad(scaled, inputs, create_graph=create_graph, allow_unused=True)
        if scaler is None:
            return gradients
        Session.active.ledger.latest.scaled = False  # type: ignore[union-attr]
        scale = scaler._get_scale_async().clone()
        return tuple(None if gradient is None else gradient / scale for gradient in gradients)
