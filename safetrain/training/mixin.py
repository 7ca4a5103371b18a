"""The way in for a LightningModule."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from ..findings.report import Report
from .guard_callback import GuardCallback, attach_guard
from .phase import Phase

_Host = LightningModule if TYPE_CHECKING else object


class SafeTrainMixin(_Host):  # type: ignore[misc, valid-type]
    """Goes before LightningModule in the base classes; nothing else about the module changes.

    A `dummy_batch()` method, here or on the data module, lets the preflight run before any data is read.
    """

    safetrain_ignore: Sequence[str] = ()
    """Codes not to report or stop on."""
    check_gradients = False
    """Test the gradients for NaN before every step. Otherwise that is done under DDP, and if the loss is not finite."""

    __jit_unused_properties__ = [*LightningModule.__jit_unused_properties__, "safetrain_report", "_guard"]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        order = cls.__mro__
        if LightningModule in order and order.index(LightningModule) < order.index(SafeTrainMixin):
            bases = sorted(cls.__bases__, key=lambda base: not issubclass(base, SafeTrainMixin))
            raise TypeError(
                "SafeTrainMixin must come before LightningModule, or it has no effect: "
                f"write `class {cls.__name__}({', '.join(base.__name__ for base in bases)})`"
            )
        if LightningModule not in order and any(base.__name__ == "LightningModule" for base in order):
            raise TypeError(
                "SafeTrainMixin needs `lightning.LightningModule`; import it from there, not from pytorch_lightning"
            )

    # Attaching here, not in a hook, survives hooks that are overridden without `super()`.
    @property
    def trainer(self) -> Trainer:
        return super().trainer

    @trainer.setter
    def trainer(self, trainer: Trainer | None) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if trainer is not None:
            attach_guard(trainer)

    @property
    def _guard(self) -> GuardCallback:
        return attach_guard(self.trainer)

    @property
    def safetrain_report(self) -> Report:
        """The findings and notes of the latest `fit`."""
        return self._guard.report

    def preflight_phases(self) -> Sequence[Phase]:
        """Each distinct form that `training_step` takes, such as one that begins in a late epoch."""
        return [Phase("training")]

    def safe_update(
        self,
        loss: Tensor | Mapping[Any, Tensor],
        optimizer: Optimizer | None = None,
        *,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        accumulate: int = 1,
        retain_graph: bool = False,
    ) -> bool:
        """Clear, backward, accumulate, average over ranks, clip, step and schedule; returns whether weights moved.

        The loss reaches only this optimizer's parameters. With `{optimizer: loss}`, all backwards precede all steps.
        """
        losses = loss if isinstance(loss, Mapping) else {optimizer: loss}
        return self._guard.manual.update(losses, clip_norm, clip_value, accumulate, retain_graph)

    def safe_grad(
        self, loss: Tensor, inputs: Sequence[Tensor] | Tensor, *, create_graph: bool = False
    ) -> tuple[Tensor | None, ...]:
        """`torch.autograd.grad` under the loss scale, so that small float16 gradients survive. None if unused."""
        return self._guard.manual.grad(loss, [inputs] if isinstance(inputs, Tensor) else list(inputs), create_graph)

    def lookahead(
        self, loss: Tensor, parameters: nn.Module | Mapping[str, Tensor], lr: float | Tensor
    ) -> dict[str, Tensor]:
        """The weights after one differentiable SGD step, for `torch.func.functional_call`. Nothing is moved."""
        named = parameters.named_parameters() if isinstance(parameters, nn.Module) else parameters.items()
        weights = {name: weight for name, weight in named if weight.requires_grad}
        gradients = self.safe_grad(loss, list(weights.values()), create_graph=True)
        return {
            name: weight - lr * grad for (name, weight), grad in zip(weights.items(), gradients) if grad is not None
        }
