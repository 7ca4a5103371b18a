"""Building the Trainer from a config."""

import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig

from ..data import RecipeData
from ..errors import InputError
from .schema import build


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [] if isinstance(value, bool | None) else [value]


def build_trainer(
    config: DictConfig, task: LightningModule, data: Any, callbacks: list[Callback], loggers: list[Any]
) -> Trainer:
    """The callbacks and loggers of `trainer.*` come on top of those given."""
    factory = build(config, "trainer", _partial_=True)
    settings = factory.keywords
    settings["callbacks"] = [*callbacks, *_listed(settings.get("callbacks"))]
    settings["logger"] = [*loggers, *_listed(settings.get("logger"))] or False
    settings["enable_checkpointing"] = any(isinstance(item, Checkpoint) for item in settings["callbacks"])
    if isinstance(data, RecipeData):  # it shards its loaders itself
        settings["use_distributed_sampler"] = False
    trainer = _construct(factory)
    if type(trainer.strategy) is DDPStrategy and getattr(task, "find_unused_parameters", False):
        trainer.strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    if trainer._accelerator_connector._layer_sync and trainer.strategy.root_device.type == "cpu":
        trainer.strategy._layer_sync = None  # type: ignore[attr-defined]
        if trainer.world_size > 1 and trainer.is_global_zero:
            print("note: torch synchronises BatchNorm only on GPUs, so each rank keeps its own", file=sys.stderr)
    return trainer


def _construct(factory: Any) -> Trainer:
    try:
        return factory()
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise InputError(f"cannot build `trainer`: {error}") from None
