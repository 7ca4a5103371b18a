"""What each verb does with a config."""

import argparse
import logging
import sys
import warnings
from pathlib import Path
from typing import Any

import lightning
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from omegaconf import DictConfig

from ..errors import InputError
from ..training.checkpoints import checkpoint_callbacks, load_for_evaluation
from ..training.task import Task
from .outputs import RunOutputs
from .run_folder import claim_folder
from .schema import build, check_components
from .trainers import build_trainer


def _quieten_lightning() -> None:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for advice in ("does not have many workers", "in eval mode at the start", "smaller than the logging interval",
                   "exists and is not empty", "LeafSpec", "predict returned None", "DistributedSampler. is used"):  # fmt: skip
        warnings.filterwarnings("ignore", f"(?s).*{advice}")


def _load_checkpoint(verb: str, config: DictConfig, task: LightningModule, checkpoint: str | None) -> None:
    if checkpoint is not None:
        load_for_evaluation(task, checkpoint)
    elif (config.get("model") or {}).get("pretrained") is not True:
        raise InputError(f"`{verb}` needs --checkpoint CKPT")


def _fit(trainer: Trainer, task: LightningModule, data: LightningDataModule, outputs: RunOutputs) -> None:
    trainer.fit(task, datamodule=data)
    trainer.save_checkpoint(outputs.folder / "checkpoints" / "last.ckpt")
    if trainer.enable_validation and outputs.validated_at != trainer.global_step:
        trainer.validate(task, datamodule=data, verbose=False)


def run(verb: str, config: DictConfig, args: argparse.Namespace) -> int:
    _quieten_lightning()
    check_components(config)
    if verb == "fit" and not config.demo and config.data.get("root", "") is None:
        raise InputError("demo=false trains the full-size model, which needs data.root")
    lightning.seed_everything(config.seed, verbose=False)
    data, task = build(config, "data"), build(config, "task")
    if verb == "preflight":
        from .preflight import run_preflight

        return run_preflight(config, task, data, args.json)
    if verb != "fit":
        _load_checkpoint(verb, config, task, args.checkpoint)
    elif isinstance(task, Task):
        task.load_pretrained()
        task.restart_average()

    # Only rank 0 knows the folder until the ranks have met; `RunOutputs` then shares it.
    folder = claim_folder(verb, config.name, config.output_dir) if rank_zero_only.rank == 0 else Path()
    outputs = RunOutputs(verb, config, folder)
    if verb == "export":
        from ..training.export import export

        if not isinstance(task, Task):
            raise InputError("`export` needs a safetrain.Task, which says what the network's inputs are")
        outputs.write_config()
        for path in export(task, data, folder, args.format):
            print(f"wrote {path}{' (demo)' * config.demo}")
        return 0

    callbacks: list[Callback] = [outputs]
    loggers: list[Any] = []
    if verb == "fit":
        callbacks += checkpoint_callbacks(folder / "checkpoints", getattr(task, "headline", None))
        loggers = [CSVLogger(folder / "logs", name="csv"), TensorBoardLogger(folder / "logs", name="tensorboard")]
    trainer = build_trainer(config, task, data, callbacks, loggers)
    if verb == "fit":
        _fit(trainer, task, data, outputs)
    elif verb == "predict":
        trainer.predict(task, datamodule=data, return_predictions=False)
    else:
        getattr(trainer, verb)(task, datamodule=data, verbose=False)
    if trainer.is_global_zero:
        outputs.finish(task)
        print(outputs.summary(), file=sys.stdout)
    return 0
