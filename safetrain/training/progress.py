"""One progress bar for the whole run, in optimizer steps."""

import math
import sys
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

SECONDS_BETWEEN_LOG_LINES = 30.0


class StepProgress(ProgressBar):
    """On a terminal it redraws in place. In a log file it is redrawn rarely, and evaluations draw nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._training: tqdm | None = None
        self._evaluation: tqdm | None = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def print(self, *values: Any, sep: str = " ", end: str = "\n", **_: Any) -> None:
        tqdm.write(sep.join(map(str, values)), end=end)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        limits = [trainer.max_steps] if trainer.max_steps >= 0 else []
        if (trainer.max_epochs or 0) > 0 and math.isfinite(trainer.num_training_batches):
            per_epoch = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            limits.append(per_epoch * (trainer.max_epochs or 0))
        self._training = tqdm(
            total=min(limits, default=None),
            initial=trainer.global_step,
            unit="step",
            file=sys.stdout,
            dynamic_ncols=True,
            disable=not self._enabled,
            miniters=1,
            mininterval=0.2 if sys.stdout.isatty() else SECONDS_BETWEEN_LOG_LINES,
        )

    def _show_training(self, trainer: Trainer) -> None:
        if self._training is not None and self._enabled:
            epochs = f"/{trainer.max_epochs}" if (trainer.max_epochs or 0) > 0 else ""
            self._training.set_description(f"epoch {trainer.current_epoch + 1}{epochs}", refresh=False)
            self._training.set_postfix(trainer._logger_connector._progress_bar_metrics, refresh=False)
            self._training.update(trainer.global_step - self._training.n)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._show_training(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training is not None and self._enabled:
            self._training.set_postfix(trainer._logger_connector._progress_bar_metrics, refresh=False)

    def _start_evaluation(self, name: str, batches: list[int | float]) -> None:
        total = int(sum(batches)) if math.isfinite(sum(batches)) else None
        shown = self._enabled and sys.stdout.isatty()
        self._evaluation = tqdm(
            desc=name, total=total, unit="batch", file=sys.stdout, dynamic_ncols=True, leave=False, disable=not shown
        )

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("validation", trainer.num_val_batches)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("test", trainer.num_test_batches)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_evaluation("prediction", trainer.num_predict_batches)

    def _advance_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.update()

    def _close_evaluation(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.close()

    def _close(self, *_: Any, **__: Any) -> None:
        self._close_evaluation()
        if self._training is not None:
            self._training.close()

    on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _advance_evaluation
    on_validation_end = on_test_end = on_predict_end = _close_evaluation
    on_train_end = on_exception = _close
