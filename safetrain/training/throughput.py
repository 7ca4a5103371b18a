"""How fast a run trains, and how much of that time goes into waiting for batches."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any

from lightning import Callback, LightningModule, Trainer

from ..rules.patches import Patches


@dataclass
class Stretch:
    batches: int = 0
    seconds: float = 0.0
    waiting: float = 0.0

    def figures(self, samples_per_batch: int | None) -> dict[str, float]:
        rate = self.batches / self.seconds
        speed = (
            {"speed/samples_per_s": rate * samples_per_batch} if samples_per_batch else {"speed/batches_per_s": rate}
        )
        return {**speed, "speed/data_wait_percent": 100 * self.waiting / self.seconds}


class Throughput(Callback):
    """Counts from the request for a batch to the end of its step, so validation and checkpoints are left out.

    The figures go to the loggers alone: in `self.log` they would make two equal runs' checkpoints differ.
    """

    def __init__(self) -> None:
        self.run, self._recent = Stretch(), Stretch()
        self._samples_per_batch: int | None = None
        self._requested: float | None = None
        self._waiting = 0.0
        self._patches = Patches()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        batch_size = getattr(getattr(trainer, "datamodule", None), "batch_size", None)
        self._samples_per_batch = batch_size * trainer.world_size if isinstance(batch_size, int) else None
        self._patches.wrap(trainer.fit_loop.epoch_loop, "_on_before_fetch", self._request)
        self._patches.wrap(trainer.fit_loop.epoch_loop, "_on_after_fetch", self._receive)

    def _request(self, original: Any) -> None:
        self._requested = perf_counter()
        original()

    def _receive(self, original: Any) -> None:
        original()
        self._waiting = perf_counter() - (self._requested or 0)

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        if self._requested is None:
            return
        seconds, self._requested = perf_counter() - self._requested, None
        for stretch in (self.run, self._recent):
            stretch.batches += 1
            stretch.seconds += seconds
            stretch.waiting += self._waiting
        if trainer._logger_connector.should_update_logs:
            step = trainer.fit_loop.epoch_loop._batches_that_stepped
            for logger in trainer.loggers:
                logger.log_metrics(self._recent.figures(self._samples_per_batch), step)
            self._recent = Stretch()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._patches.close()

    def summary(self) -> str:
        (name, rate), (_, waiting) = self.run.figures(self._samples_per_batch).items()
        unit = name.removeprefix("speed/").removesuffix("_per_s")
        return f"{rate:,.1f} {unit}/s, {waiting:.0f}% of the time waiting for data"
