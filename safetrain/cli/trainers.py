"""Building the Trainer from a config."""

import os
import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.plugins.io import CheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.strategies.launchers import _MultiProcessingLauncher, _SubprocessScriptLauncher
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from omegaconf import DictConfig

from ..data import RecipeData
from ..errors import InputError
from ..training.checkpoint_io import SafeCheckpointIO
from ..training.guard_callback import attach_guard
from ..training.loops import FitLoop
from ..training.progress import StepProgress
from ..training.ranks import RankLauncher
from .schema import build


def _listed(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return list(value.values())
    return value if isinstance(value, list) else [] if isinstance(value, bool | None) else [value]


def _holds(items: list[Any], kind: type) -> bool:
    return any(isinstance(item, kind) for item in items)


def _follow_launcher(settings: dict[str, Any]) -> None:
    """Take the number of nodes and of processes on each from torchrun or srun, which have started them already."""
    if TorchElasticEnvironment.detect():
        launcher, ranks = "torchrun", int(os.environ["WORLD_SIZE"])
        nodes = ranks // int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    elif SLURMEnvironment.detect():
        launcher, ranks = "SLURM", int(os.environ["SLURM_NTASKS"])
        nodes = int(os.environ.get("SLURM_NNODES", 1))
        if ranks == 1:  # a single task starts its own ranks, as it does outside SLURM
            if not _holds(settings["plugins"], ClusterEnvironment):
                settings["plugins"].append(LightningEnvironment())
            return
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(ranks // nodes))  # Lightning insists on it
    else:
        return
    if ranks % nodes:
        raise InputError(f"{launcher} started {ranks} processes on {nodes} nodes; every node needs the same number")
    for key, count in (("devices", ranks // nodes), ("num_nodes", nodes)):
        given = settings.get(key, 1)
        if given in (1, -1, "auto"):
            settings[key] = count
        elif not isinstance(given, str) and (len(given) if isinstance(given, list) else given) != count:
            raise InputError(f"trainer.{key} is {given}, but {launcher} makes it {count}; leave it out")


def build_trainer(
    config: DictConfig, task: LightningModule, data: Any, callbacks: list[Callback], loggers: list[Any]
) -> Trainer:
    """The callbacks and loggers of `trainer.*` come on top of those given."""
    factory = build(config, "trainer", _partial_=True)
    settings = factory.keywords
    settings["callbacks"] = [*callbacks, *_listed(settings.get("callbacks"))]
    settings["logger"] = [*loggers, *_listed(settings.get("logger"))] or False
    settings["plugins"] = _listed(settings.get("plugins"))
    settings["enable_checkpointing"] = _holds(settings["callbacks"], Checkpoint)
    if settings.get("enable_progress_bar") is not False and not _holds(settings["callbacks"], ProgressBar):
        settings["callbacks"].append(StepProgress())
    if isinstance(data, RecipeData):  # it shards its loaders itself
        settings["use_distributed_sampler"] = False
    _follow_launcher(settings)
    trainer = _construct(factory)

    strategy = trainer.strategy
    if isinstance(strategy.launcher, _MultiProcessingLauncher):
        raise InputError("trainer.strategy cannot spawn or fork its ranks from the command line; use `ddp`")
    if isinstance(launcher := strategy.launcher, _SubprocessScriptLauncher):
        strategy._launcher = RankLauncher(launcher.cluster_environment, launcher.num_processes, launcher.num_nodes)
    if not _holds(settings["plugins"], CheckpointIO):
        strategy._checkpoint_io = SafeCheckpointIO()
    trainer.fit_loop = FitLoop(trainer)
    attach_guard(trainer)
    # Lightning's SIGTERM handler can hang several ranks, and exits 0 without saving.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    if type(strategy) is DDPStrategy and getattr(task, "find_unused_parameters", False):
        strategy._ddp_kwargs.setdefault("find_unused_parameters", True)
    if trainer._accelerator_connector._layer_sync and strategy.root_device.type == "cpu":
        strategy._layer_sync = None  # type: ignore[attr-defined]
        if trainer.world_size > 1 and trainer.is_global_zero:
            print("note: torch synchronises BatchNorm only on GPUs, so each rank keeps its own", file=sys.stderr)
    return trainer


def _construct(factory: Any) -> Trainer:
    try:
        return factory()
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise InputError(f"cannot build `trainer`: {error}") from None
