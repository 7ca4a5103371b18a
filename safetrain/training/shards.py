"""Evaluation counts each sample once, although DistributedSampler pads the ranks to one length.

The padding is dropped. Where it is a whole batch, that batch still runs, so that every rank makes the same collective
calls, but it has no weight in `self.log`, and the module and its metrics are put back afterwards.
"""

from collections.abc import Callable
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.loops import _EvaluationLoop
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultMetric
from lightning.pytorch.trainer.states import RunningStage
from torch.utils.data import DistributedSampler
from torchmetrics import Metric

from ..rules.patches import Patches
from ..rules.snapshot import Snapshot

_EVALUATION = (RunningStage.VALIDATING, RunningStage.TESTING, RunningStage.SANITY_CHECKING)


def _log_without_weight(
    original: Callable[..., None], module: Any, name: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    reduction = kwargs.get("reduce_fx", "mean")
    if not isinstance(value, Metric) and getattr(reduction, "__name__", reduction) == "sum":
        value = value * 0
    original(module, name, value, *args, **{**kwargs, "batch_size": 0})


def _compute_with_exact_count(original: Callable[..., Any], logged: Any) -> Any:
    """Lightning averages the ranks' sample counts as integers, which rounds down unless they are all equal."""
    count = getattr(logged, "cumulated_batch_size", None)
    with Patches() as patches:
        if count is not None:
            patches.set(logged, "cumulated_batch_size", count.to(logged.value.dtype, copy=True))
        return original(logged)


class ExactShards:
    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer

    def install(self, patches: Patches) -> None:
        patches.wrap(self.trainer._data_connector, "_prepare_dataloader", self._prepare)
        patches.wrap(_ResultMetric, "compute", _compute_with_exact_count)
        patches.wrap(_EvaluationLoop, "_evaluation_step", self._step)

    def _prepare(self, original: Callable[..., Any], dataloader: Any, shuffle: bool, mode: RunningStage) -> Any:
        loader = original(dataloader, shuffle=shuffle, mode=mode)
        batches = getattr(loader, "batch_sampler", None)
        sampler: Any = getattr(batches or loader, "sampler", None)
        batch_size = 1 if batches is None else getattr(batches, "batch_size", None)
        if mode not in _EVALUATION or not isinstance(sampler, DistributedSampler) or not batch_size:
            return loader
        size = len(sampler.dataset)  # type: ignore[arg-type]
        real = len(range(sampler.rank, size, sampler.num_replicas))
        if real < sampler.num_samples and not getattr(batches, "drop_last", False):
            if real % batch_size:
                sampler.num_samples, sampler.total_size = real, size
            else:
                loader._safetrain_padding_batch = real // batch_size
        return loader

    def _step(
        self, original: Callable[..., None], loop: Any, batch: Any, batch_idx: int, dataloader_idx: int, *args: Any
    ) -> None:
        with Patches() as padding:
            if batch_idx == getattr(loop._combined_loader.flattened[dataloader_idx], "_safetrain_padding_batch", None):
                module = self.trainer.lightning_module
                padding.callback(Snapshot([module], module.device, weights=False, skip=[self.trainer]).restore)
                padding.wrap(LightningModule, "log", _log_without_weight)
            original(loop, batch, batch_idx, dataloader_idx, *args)
