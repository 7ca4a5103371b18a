"""The `preflight` verb: a fit on one process that ends where training would begin."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from ..rules.patches import Patches
from ..training.guard_callback import attach_guard
from ..training.preflight import find_dummy_batch
from .program_verbs import require_writable
from .trainers import build_trainer


class _Checked(Exception):
    pass


class _EndAfterPreflight(Callback):
    def __init__(self, rehearsed: bool) -> None:
        self.rehearsed = rehearsed

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.rehearsed:
            raise _Checked

    def on_train_batch_end(self, *args: Any) -> None:
        raise _Checked


def run_preflight(config: DictConfig, task: LightningModule, data: Any, json_file: Path | None) -> int:
    require_writable(json_file)
    alone = {"devices": 1, "num_nodes": 1, "strategy": "auto", "num_sanity_val_steps": 0, "enable_progress_bar": False}
    config = DictConfig(OmegaConf.merge(config, {"trainer": {**alone, "logger": False, "callbacks": None}}))
    rehearsed = find_dummy_batch(task, data) is not None
    trainer = build_trainer(config, task, data, [_EndAfterPreflight(rehearsed)], [])
    guard = attach_guard(trainer)
    guard.stops = False
    with Patches() as patches, suppress(_Checked):
        if rehearsed:
            patches.set(data, "prepare_data", lambda: None)
            patches.set(data, "setup", lambda stage: None)
        trainer.fit(task, datamodule=data)
    if json_file is not None:
        guard.report.write(json_file)
    print(f"{guard.report}\n\npreflight {config.name}{' (demo)' * config.demo}: {guard.report.summary(training=False)}")
    return int(bool(guard.report.findings))
