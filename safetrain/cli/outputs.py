"""What a run leaves in its folder, and its closing summary."""

import json
import math
import time
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from omegaconf import DictConfig, OmegaConf

from ..findings.report import Report
from ..training.checkpoint_io import replace_file
from ..training.guard_callback import attach_guard
from ..training.task import Task
from ..training.throughput import Throughput


def _write_text(path: Path, text: str) -> None:
    replace_file(path, lambda file: file.write(text.encode()))


class RunOutputs(Callback):
    def __init__(self, verb: str, config: DictConfig, folder: Path) -> None:
        self.verb, self.config, self.folder = verb, config, folder
        self.title = config.name + " (demo: generated data)" * config.demo
        self.metrics: dict[str, float] = {}
        self.validated_at: int | None = None
        self._logs: list[str] = []  # one for each start of this run; a refused attempt's is not among them
        self._started = time.monotonic()
        self.throughput = Throughput()

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": self.metrics, "validated_at": self.validated_at, "logs": self._logs}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.metrics, self.validated_at = dict(state["metrics"]), state["validated_at"]
        self._logs = list(dict.fromkeys([*state["logs"], *self._logs]))

    def write_config(self) -> None:
        _write_text(self.folder / "config.yaml", OmegaConf.to_yaml(self.config))

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(pl_module, Task):
            pl_module.output_dir = self.folder
        if trainer.is_global_zero:
            self.write_config()
            if stage == "fit":
                self._logs = [f"logs/csv/version_{trainer.loggers[0].version}/metrics.csv"]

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

    def finish(self, trainer: Trainer) -> None:
        if not trainer.is_global_zero:
            return
        from ..training.figures import plot_curves, plot_pictures

        if self.verb == "fit":
            self.metrics["step"] = trainer.global_step
        finite = {name: value if math.isfinite(value) else None for name, value in sorted(self.metrics.items())}
        _write_text(self.folder / "metrics.json", json.dumps({**finite, "demo": self.config.demo}, indent=2) + "\n")
        logs = [self.folder / log for log in self._logs if (self.folder / log).exists()]
        plot_curves(logs, self.folder / "curves.png", self.title)
        module = trainer.lightning_module
        if isinstance(module, Task) and module.pictures:
            plot_pictures(module.pictures, self.folder / "predictions.png", self.title)
        print(self._summary(attach_guard(trainer).report))

    def _summary(self, report: Report) -> str:
        steps = f"{self.metrics['step']} steps, " if "step" in self.metrics else ""
        lines = [f"{self.verb} {self.title}: {steps}{time.monotonic() - self._started:.0f} s"]
        shown = {name: value for name, value in self.metrics.items() if name.startswith(("val", "test", "train/loss"))}
        lines += [f"  {name:<23} {value:.4g}" for name, value in sorted(shown.items())]
        if self.throughput.run.batches:
            lines.append(f"  {'speed':<24}{self.throughput.summary()}")
        if self.verb == "fit":
            lines.append(f"  {'guard':<24}{report.summary()}")
        return "\n".join([*lines, f"  {'folder':<24}{self.folder}"])
