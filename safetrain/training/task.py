"""The LightningModule that every recipe starts from."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from lightning import LightningModule
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from torchmetrics import Metric, MetricCollection

from ..errors import InputError
from .mixin import SafeTrainMixin

OptimizerFactory = Callable[..., Optimizer]
Schedule = Callable[[int, int, int], float]
"""(updates so far, updates in an epoch, updates in all) to the factor on each group's learning rate."""

SAMPLE_PICTURES = 8


class Task(SafeTrainMixin, LightningModule):
    """A network with its loss, metric and schedule. A recipe fills in the methods down to `example_inputs`.

    With `average_decay`, an exponential average of the weights follows each update, and is what gets evaluated.
    """

    headline: str
    """The metric that picks the best checkpoint, such as `val/top1`. Higher is better."""
    check_gradients = True

    def __init__(
        self,
        *,
        network: nn.Module,
        optimizer: OptimizerFactory,
        schedule: Schedule,
        average_decay: float | None = None,
        channels_last: bool = True,
        compile: bool | Literal["cuda_graphs"] = False,
    ) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last) if channels_last else network
        self.build_optimizer, self.schedule, self.average_decay = optimizer, schedule, average_decay
        self.averaged = None if average_decay is None else copy.deepcopy(network).requires_grad_(False).eval()
        self.output_dir = Path()
        self.pictures: list[Image.Image] = []
        if compile:
            self.network.compile(mode="reduce-overhead" if compile == "cuda_graphs" else None)

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """The named terms of the training loss, already weighted."""
        raise NotImplementedError

    def infer(self, batch: Any) -> Any:
        """The predictions of `self.evaluated` for a batch, which may have no labels."""
        raise NotImplementedError

    def build_metric(self) -> Metric | MetricCollection:
        """A fresh metric whose `compute` gives a dictionary, in percent."""
        raise NotImplementedError

    def score(self, metric: Any, batch: Any, predictions: Any) -> None:
        """Update the metric with one batch."""
        raise NotImplementedError

    def draw(self, batch: Any, predictions: Any, index: int) -> Image.Image | None:
        """A picture of one sample's prediction, or None if the batch has no such sample."""
        return None

    def write_predictions(self, batch: Any, predictions: Any, folder: Path) -> list[Any]:
        """Write each sample's files into `folder`. The plain values returned go to `write_prediction_summary`."""
        raise NotImplementedError

    def write_prediction_summary(self, records: list[Any], folder: Path) -> None:
        """Called once, on rank 0, with the records of every rank."""

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": [parameter for parameter in self.network.parameters() if parameter.requires_grad]}]

    def load_pretrained(self) -> None:
        """Load the weights that training starts from. Only a fresh `fit` calls this."""

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        """Load into `self.network` a checkpoint that the setup's original code wrote."""
        raise InputError(f"{type(self).__name__} reads only safetrain's checkpoints")

    def example_inputs(self, data: Any) -> tuple[Tensor, ...]:
        """Inputs for tracing `exported()`, with a batch of two or more. `data` is the data module."""
        raise InputError(f"{type(self).__name__} cannot be exported")

    def exported(self) -> nn.Module:
        return self.evaluated

    @property
    def evaluated(self) -> nn.Module:
        return self.network if self.averaged is None else self.averaged

    def restart_average(self) -> None:
        if self.averaged is not None:
            self.averaged.load_state_dict(self.network.state_dict())

    def configure_optimizers(self) -> Any:
        optimizer = self.build_optimizer(self.parameter_groups())
        if self.averaged is not None:
            optimizer.register_step_post_hook(lambda *_: self._update_average())
        scheduler = LambdaLR(optimizer, lambda step: self._rate_factor(step))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _rate_factor(self, step: int) -> float:
        trainer = self.trainer
        if math.isinf(trainer.num_training_batches):  # the loader does not exist yet; `on_train_start` asks again
            return 1.0
        per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
        # `max_steps` cuts a schedule in epochs short; it is the schedule's length only where there is no other.
        epochs = trainer.max_epochs or 0
        total = epochs * per_epoch if epochs > 0 else trainer.max_steps
        return self.schedule(step, per_epoch, total)

    def on_train_start(self) -> None:
        for config in self.trainer.lr_scheduler_configs:
            scheduler: Any = config.scheduler
            for group, peak in zip(scheduler.optimizer.param_groups, scheduler.base_lrs):
                group["lr"] = peak * self._rate_factor(scheduler.last_epoch)

    @torch.no_grad()
    def _update_average(self) -> None:
        assert self.averaged is not None and self.average_decay is not None
        averages = [*self.averaged.parameters(), *self.averaged.buffers()]
        pairs = list(zip(averages, [*self.network.parameters(), *self.network.buffers()]))
        floats = [pair for pair in pairs if pair[0].is_floating_point()]
        torch._foreach_lerp_(*map(list, zip(*floats)), 1 - self.average_decay)  # type: ignore[call-overload]
        if counters := [pair for pair in pairs if not pair[0].is_floating_point()]:
            torch._foreach_copy_(*map(list, zip(*counters)))  # type: ignore[arg-type]

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        terms = self.losses(batch)
        loss = torch.stack([term.float() for term in terms.values()]).sum()
        self.log("train/loss", loss, prog_bar=True)
        if len(terms) > 1:
            self.log_dict({f"train/{name}": term for name, term in terms.items()})
        return loss

    def _start_evaluation(self) -> None:
        # In a list, so that the metric stays out of the state dictionary and of DDP's buffers.
        self._metric = [self.build_metric().to(self.device)]
        self.pictures = []

    def _evaluate(self, batch: Any, batch_idx: int) -> None:
        predictions = self.infer(batch)
        self.score(self._metric[0], batch, predictions)
        if self.trainer.is_global_zero and batch_idx < SAMPLE_PICTURES:
            # Spread over the first batches, because a sorted data set opens with look-alikes.
            batches = self.trainer.num_test_batches if self.trainer.testing else self.trainer.num_val_batches
            share = math.ceil(SAMPLE_PICTURES / max(1, min([*batches, SAMPLE_PICTURES])))
            drawn = (self.draw(batch, predictions, index) for index in range(share))
            self.pictures = [*self.pictures, *filter(None, drawn)][:SAMPLE_PICTURES]

    def _finish_evaluation(self, split: str) -> None:
        for name, value in self._metric.pop().compute().items():
            key = f"{split}/{name}"
            # Already equal on every rank, which `max` leaves exact.
            self.log(key, float(value), prog_bar=key == self.headline, sync_dist=True, reduce_fx="max")

    def on_validation_epoch_start(self) -> None:
        self._start_evaluation()

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._finish_evaluation("val")

    def on_test_epoch_start(self) -> None:
        self._start_evaluation()

    def test_step(self, batch: Any, batch_idx: int) -> None:
        self._evaluate(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._finish_evaluation("test")

    def on_predict_start(self) -> None:
        self._records: list[Any] = []
        (self.output_dir / "predictions").mkdir(parents=True, exist_ok=True)

    def predict_step(self, batch: Any, batch_idx: int) -> None:
        self._records += self.write_predictions(batch, self.infer(batch), self.output_dir / "predictions")

    def on_predict_end(self) -> None:
        shares: list[Any] = [self._records] * self.trainer.world_size
        if self.trainer.world_size > 1:
            torch.distributed.all_gather_object(shares, self._records)
        if self.trainer.is_global_zero:
            records = [record for share in shares for record in share]
            self.write_prediction_summary(records, self.output_dir / "predictions")
