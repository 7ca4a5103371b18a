"""When a run's checkpoints are written, what they add to Lightning's, and loading one for evaluation."""

import math
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from .. import __version__
from ..errors import InputError, SafeTrainError
from ..weights import load_by_key
from .checkpoint_io import FORMAT, SECTION, plain_checkpoint, read_checkpoint, write_checkpoint
from .guard_callback import attach_guard
from .loops import FitLoop
from .rank_state import seed_rank
from .ranks import on_rank_zero
from .signals import Stopped, StopSignals
from .task import Task


def _finite(state: dict[str, Any]) -> dict[str, bool]:
    floats = {name: value for name, value in state.items() if torch.is_tensor(value) and value.is_floating_point()}
    return {name: bool(value.isfinite().all()) for name, value in floats.items() if not value.is_sparse}


def _largest(trainer: Trainer, *values: int) -> list[int]:
    """Each value's maximum over the ranks."""
    if trainer.world_size == 1:
        return list(values)
    shared = torch.tensor(values, device=trainer.strategy.root_device)
    torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
    return shared.tolist()


class RunCheckpoints(Checkpoint):
    """Writes `last.ckpt` and `best.ckpt` in `folder`, and stops the run on a signal once `last.ckpt` is current."""

    def __init__(self, trainer: Trainer, folder: Path, config: dict[str, Any], signals: StopSignals) -> None:
        assert isinstance(trainer.fit_loop, FitLoop)
        self.trainer, self.loop, self.config, self.signals = trainer, trainer.fit_loop, config, signals
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"
        self.seconds_between = 60 * config.get("checkpoint_minutes", 15)
        self.loop.seed, self.loop.batch_size = config["seed"], config["data"].get("batch_size") or 1
        self.loop.epoch_loop.after_update = self._after_update
        self.loop.epoch_loop.after_validation = self.save_if_best
        self.loop.after_run = self._save_last
        self._best_score = on_rank_zero(trainer, self._score_on_disk)
        self._saved_at, self._saved_batches = time.monotonic(), -1
        self._infinite_by_design: set[str] = set()
        self._polls_left = 0

    def _score_on_disk(self) -> float:
        try:
            return read_checkpoint(self.best)[SECTION]["score"]
        except (InputError, KeyError):  # absent or damaged, so any score is better
            return -math.inf

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The ranks built equal weights from one seed; from here on, their dropout masks must differ.
        seed_rank(self.config["seed"], trainer.global_rank)
        self._infinite_by_design = {name for name, finite in _finite(pl_module.state_dict()).items() if not finite}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.loop.checkpoint is None:  # state that cannot be saved is found now, not at the first save
            checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
            on_rank_zero(trainer, lambda: bool(plain_checkpoint(checkpoint)))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[SECTION] = {"format": FORMAT, "version": __version__, "config": self.config, **self.loop.place()}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.loop.checkpoint = checkpoint

    def _save(self, path: Path, **extra: Any) -> None:
        checkpoint = self.trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        checkpoint[SECTION] |= extra

        def write() -> None:
            for name, finite in _finite(checkpoint["state_dict"]).items():
                if not finite and name not in self._infinite_by_design:
                    kept = f"; {self.last} is unchanged" if self.last.exists() else ""
                    step = self.trainer.global_step
                    raise SafeTrainError(f"error: `{name}` is not finite at step {step}, so it was not saved{kept}")
            write_checkpoint(checkpoint, path)

        on_rank_zero(self.trainer, write)

    def _save_last(self) -> None:
        self._save(self.last)
        self._saved_at, self._saved_batches = time.monotonic(), self.loop.total_batch_idx

    def save_if_best(self) -> None:
        headline = getattr(self.trainer.lightning_module, "headline", "")
        score = self.trainer.strategy.broadcast(float(self.trainer.callback_metrics.get(headline, math.nan)))
        if score > self._best_score:
            self._save(self.best, score=score)
            self._best_score = score

    def _after_update(self, milestone: bool) -> None:
        guard = attach_guard(self.trainer)
        if not milestone and any(guard.manual._accumulated.values()):  # one optimizer stepped, another has yet to
            return
        overdue = time.monotonic() - self._saved_at >= self.seconds_between
        received, due = _largest(self.trainer, self.signals.received, int(milestone or overdue))
        if received or due:
            self._save_last()
        if received:
            raise Stopped(received)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """A validation that follows a save can be abandoned, for as long as every rank has batches to agree in."""
        batches = sum(trainer.num_val_batches)
        can_stop = self._saved_batches == self.loop.total_batch_idx >= 0 and math.isfinite(batches)
        self._polls_left = -_largest(trainer, -int(batches) if can_stop else 0)[0]

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._polls_left:
            self._polls_left -= 1
            if received := _largest(trainer, self.signals.received)[0]:
                raise Stopped(received)


def load_for_evaluation(module: LightningModule, path: str) -> None:
    """Load the weights of one of our checkpoints, or of one that the setup's original code wrote."""
    checkpoint = read_checkpoint(path)
    if isinstance(module, Task) and "pytorch-lightning_version" not in checkpoint:
        module.load_upstream(checkpoint)
        module.restart_average()
    else:
        module.on_load_checkpoint(checkpoint)
        load_by_key(module, checkpoint.get("state_dict", checkpoint))
