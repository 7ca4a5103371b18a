"""Ties the guard to one call of the Trainer."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from ..errors import InputError
from ..findings.codes import known_codes
from ..findings.finding import Finding
from ..findings.report import Report
from ..rules.patches import Patches
from ..rules.session import Session, announce
from .forks import fork_until_alive
from .manual import ManualUpdates
from .preflight import find_dummy_batch
from .rank_channel import RankChannel
from .shards import ExactShards
from .steps import GuardedSteps

_recording = threading.Lock()


class GuardCallback(Callback):
    """It has no state in checkpoints, and holds nothing that cannot be pickled outside a call of the Trainer."""

    def __init__(self) -> None:
        self.report = Report()
        self.findings_file: Path | None = None
        self.stops = True
        self._patches: Patches | None = None
        self._steps: GuardedSteps | None = None
        self._channel: RankChannel | None = None
        self._speaks = True
        self._notes_shown = 0

    @property
    def manual(self) -> ManualUpdates:
        if self._steps is None:
            raise RuntimeError("safe_update, safe_grad and lookahead work only during `trainer.fit`")
        return self._steps.manual

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()
        strategy = trainer.strategy
        if stage == "fit" and (
            not isinstance(strategy, SingleDeviceStrategy | DDPStrategy) or "DeepSpeed" in type(strategy).__name__
        ):
            raise InputError(f"safetrain guards one device or DDP, not {type(strategy).__name__}")
        self._patches, self._speaks = Patches(), trainer.is_global_zero
        if stage == "fit":
            self.report, self._notes_shown = Report(), 0
            self._save()
        if trainer.world_size > 1:
            spawned = getattr(strategy, "_start_method", "popen") != "popen"
            self._channel = RankChannel(self._record, parent_reports=spawned)
            ExactShards(trainer).install(self._patches)
            self._patches.wrap(os, "fork", fork_until_alive)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._patches is not None
        ignore = getattr(pl_module, "safetrain_ignore", ())
        session = Session(ignore=known_codes(ignore), stops=self.stops, on_finding=self._found, root=pl_module)
        self._steps = GuardedSteps(trainer, self._patches.enter_context(session))
        self._steps.install(self._patches)
        if dummy_batch := find_dummy_batch(pl_module, getattr(trainer, "datamodule", None)):
            self._steps.preflight(dummy_batch)
            self._take_notes()

    def _found(self, finding: Finding) -> None:
        self._record(finding)
        if self._channel is not None and not self._speaks:
            self._channel.share(finding)

    def _record(self, finding: Finding) -> None:
        with _recording:
            if self.report.add(finding) and self._speaks and self._steps is not None and self._steps.session.stops:
                announce(finding)
            self._save()

    def _save(self) -> None:
        if self.findings_file is not None and self._speaks:
            self.report.write(self.findings_file)

    def _take_notes(self) -> None:
        if self._steps is None:
            return
        own = self._steps.session.report
        if len(own.notes) == self._notes_shown and own.peak_memory == self.report.peak_memory:
            return
        for note in own.notes[self._notes_shown :]:
            if self._speaks and self.stops:
                print(f"safetrain: note: {note}", file=sys.stderr)
            self.report.note(note)
        self._notes_shown, self.report.peak_memory = len(own.notes), own.peak_memory
        with _recording:
            self._save()

    def on_train_batch_end(self, trainer: Trainer, *args: Any) -> None:
        self._take_notes()
        if self._channel is not None:
            self._channel.raise_if_stopped()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Under manual optimization Lightning stops DDP's buffer broadcast, so the ranks' statistics drift apart."""
        wrapper: Any = trainer.model
        if (
            self._steps is not None
            and not pl_module.automatic_optimization
            and getattr(wrapper, "broadcast_buffers", False)
        ):
            with torch.no_grad():
                wrapper._sync_buffers()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._channel is not None:
            trainer.strategy.barrier()  # every rank's findings are posted before rank 0 reads them a last time

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        replacement = exception
        if self._channel is not None and isinstance(exception, Exception):
            replacement = self._channel.fail(exception)
        self._close()
        if replacement is not exception:
            raise replacement from None

    def _close(self) -> None:
        self._take_notes()
        if self._patches is not None:
            self._patches.close()
        if self._channel is not None:
            self._channel.close()
        self._patches = self._steps = self._channel = None


def attach_guard(trainer: Trainer) -> GuardCallback:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    if (guard := vars(trainer).get("_safetrain_guard")) is None:  # kept there, since a rehearsal empties the callbacks
        guard = vars(trainer)["_safetrain_guard"] = GuardCallback()
    if guard not in callbacks:
        # First, so that on an exception it acts before any callback that might wait for the other ranks.
        callbacks.insert(0, guard)
    return guard
