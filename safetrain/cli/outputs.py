"""What a run leaves in its folder, and its closing summary."""

import json
import math
import time
from pathlib import Path

import torch
from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from ..training.task import Task


class RunOutputs(Callback):
    def __init__(self, verb: str, config: DictConfig, folder: Path) -> None:
        self.verb, self.config, self.folder = verb, config, folder
        self.title = config.name + " (demo: generated data)" * config.demo
        self.metrics: dict[str, float] = {}
        self.validated_at: int | None = None
        self._started = time.monotonic()

    def write_config(self) -> None:
        (self.folder / "config.yaml").write_text(OmegaConf.to_yaml(self.config), encoding="utf-8")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.folder = trainer.strategy.broadcast(self.folder)
        if isinstance(pl_module, Task):
            pl_module.output_dir = self.folder
        if trainer.is_global_zero:
            self.write_config()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The ranks built equal weights from one seed; from here on, their dropout masks must differ.
        torch.manual_seed(self.config.seed + 1 + trainer.global_rank)

    def _collect(self, trainer: Trainer) -> None:
        self.metrics |= {name: float(value) for name, value in trainer.callback_metrics.items()}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step
            self._collect(trainer)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._collect(trainer)
        self.metrics["step"] = trainer.global_step

    def finish(self, module: LightningModule) -> None:
        from ..training.figures import plot_curves, plot_pictures

        finite = {name: value if math.isfinite(value) else None for name, value in sorted(self.metrics.items())}
        (self.folder / "metrics.json").write_text(json.dumps({**finite, "demo": self.config.demo}, indent=2) + "\n")
        logs = sorted(self.folder.glob("logs/csv/*/metrics.csv"), key=lambda log: log.stat().st_mtime)
        plot_curves(logs, self.folder / "curves.png", self.title)
        if isinstance(module, Task) and module.pictures:
            plot_pictures(module.pictures, self.folder / "predictions.png", self.title)

    def summary(self) -> str:
        steps = f"{self.metrics['step']} steps, " if "step" in self.metrics else ""
        lines = [f"{self.verb} {self.title}: {steps}{time.monotonic() - self._started:.0f} s"]
        shown = {name: value for name, value in self.metrics.items() if name.startswith(("val", "test", "train/loss"))}
        lines += [f"  {name:<24}{value:.4g}" for name, value in sorted(shown.items())]
        return "\n".join([*lines, f"  {'folder':<24}{self.folder}"])
