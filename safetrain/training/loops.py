"""Lightning's training loops, changed so that a checkpoint marks one exact place and a resumed run starts there.

That place is just after a batch's update, and before the validation and the epoch's end that may follow it.
Lightning's own restart logic, which guesses the place from its counters, is switched off.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.loops import _FitLoop, _Loop, _TrainingEpochLoop
from lightning.pytorch.loops.fetchers import _DataFetcher
from lightning.pytorch.utilities.model_helpers import is_overridden

from ..data.batches import EpochPlans
from ..errors import InputError
from .buckets import bucket_order, set_bucket_order
from .checkpoint_io import SECTION
from .rank_state import generator_states, running_state, seed_rank, set_generator_states, set_running_state
from .task import Task


@contextmanager
def _effects_undone(trainer: Trainer, checkpoint: dict[str, Any]) -> Iterator[None]:
    """A resumed epoch's `on_train_epoch_start` runs again, for what no checkpoint holds, such as a frozen layer.

    Whatever it does to state that the checkpoint does hold has been done once already.
    """
    rates = [(group, group.get("lr")) for optimizer in trainer.optimizers for group in optimizer.param_groups]
    schedules = [(config.scheduler, config.scheduler.state_dict()) for config in trainer.lr_scheduler_configs]
    yield
    for group, rate in rates:
        group["lr"] = rate
    for scheduler, state in schedules:
        scheduler.load_state_dict(state)
    module = trainer.lightning_module
    if is_overridden("on_train_epoch_start", module):
        module.on_load_checkpoint(checkpoint)
    trainer.strategy.load_model_state_dict(checkpoint, strict=module.strict_loading)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        state = checkpoint["callbacks"].get(callback.state_key)
        if state and is_overridden("on_train_epoch_start", callback):
            callback.load_state_dict(state)


class EpochLoop(_TrainingEpochLoop):
    def __init__(self, trainer: Trainer, fit_loop: "FitLoop", min_steps: int | None, max_steps: int) -> None:
        super().__init__(trainer, min_steps, max_steps)
        self._start_epoch = fit_loop.start_epoch  # not the loop itself: Lightning would take that for a child loop
        self.step_open = False
        """A batch has been trained on, and what follows it has not run yet."""
        self.after_update: Callable[[bool], None] = lambda milestone: None
        """Called where a checkpoint is exact; a milestone is an epoch's last batch, or one before a validation."""
        self.after_validation: Callable[[], None] = lambda: None
        self._step_before = -1

    def _broadcast_sigterm_tensor(self) -> None:
        """The ranks agree on signals in `after_update`."""

    def reset(self) -> None:
        """`FitLoop.start_epoch` does this, unless the epoch is being resumed."""

    def on_run_start(self, data_fetcher: _DataFetcher) -> None:
        if not self._start_epoch(data_fetcher):
            super().reset()
        data_fetcher._start_profiler = self._on_before_fetch
        data_fetcher._stop_profiler = self._on_after_fetch
        if self.step_open:
            self.on_advance_end(data_fetcher)

    def advance(self, data_fetcher: _DataFetcher) -> None:
        self.step_open, self._step_before = True, self.global_step
        super().advance(data_fetcher)

    def _should_check_val_fx(self, data_fetcher: _DataFetcher) -> bool:
        """A run's last step is always followed by a validation."""
        trainer = self.trainer
        is_last = (
            0 <= self.max_steps <= self.global_step
            or (self._num_ready_batches_reached() and trainer.current_epoch + 1 == trainer.max_epochs)
            or (trainer.should_stop and trainer.fit_loop._can_stop_early)
        )
        return (is_last and trainer.enable_validation) or super()._should_check_val_fx(data_fetcher)

    def on_advance_end(self, data_fetcher: _DataFetcher) -> None:
        validates, ends_epoch = self._should_check_val_fx(data_fetcher), self._num_ready_batches_reached()
        # Without an update in this batch, gradients are being accumulated, and no checkpoint holds those.
        if self.global_step != self._step_before or ends_epoch:
            self.after_update(validates or ends_epoch)
        # Validation leaves training's random numbers alone, so that how often it runs changes nothing.
        device = self.trainer.strategy.root_device
        generators = generator_states(device) if validates else None
        super().on_advance_end(data_fetcher)
        self.step_open = False
        if generators:
            set_generator_states(generators, device)
            self.after_validation()


class FitLoop(_FitLoop):
    epoch_loop: EpochLoop

    def __init__(self, trainer: Trainer) -> None:
        """Takes over the limits of the trainer's present loop."""
        super().__init__(trainer, trainer.min_epochs, trainer.max_epochs)
        self.epoch_loop = EpochLoop(trainer, self, trainer.min_steps, trainer.max_steps)
        self.seed, self.batch_size = 0, 1
        self.checkpoint: dict[str, Any] | None = None
        """What is being resumed, until its first epoch is under way."""
        self.after_run: Callable[[], None] = lambda: None
        """Called after `on_train_end`, and also when there was nothing left to train."""
        self._mid_epoch = False
        self._epoch_generators: dict[str, Any] | None = None
        self._bucket_order: list[str] = []

    @property
    def _loaders(self) -> list[Any]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def _plans(self) -> EpochPlans | None:
        sampler = getattr(self._loaders[0], "sampler", None) if len(self._loaders) == 1 else None
        return sampler if isinstance(sampler, EpochPlans) else None

    @property
    def _private_generators(self) -> list[torch.Generator]:
        owners = [owner for loader in self._loaders for owner in (loader, getattr(loader, "sampler", None))]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if isinstance(generator, torch.Generator)]

    def _generators(self) -> dict[str, Any]:
        return generator_states(self.trainer.strategy.root_device, self._private_generators)

    def _set_generators(self, states: dict[str, Any]) -> None:
        set_generator_states(states, self.trainer.strategy.root_device, self._private_generators)

    def _extent(self) -> dict[str, Any]:
        lengths = [sized_len(getattr(loader, "dataset", None)) or 0 for loader in self._loaders]
        return {"batches": self.max_batches, "batch_size": self.batch_size, "samples": sum(lengths)}

    def place(self) -> dict[str, Any]:
        """What a checkpoint needs beside Lightning's counters. Every rank must call this."""
        trainer = self.trainer
        if not self._bucket_order and trainer.global_step:
            self._bucket_order = bucket_order(trainer)
        mine = {
            "generators": self._generators(),
            "epoch_generators": self._epoch_generators,
            "loaders": [] if self._combined_loader is None else self._combined_loader._state_dicts(),
            **running_state(trainer),
        }
        ranks = [mine] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.gather_object(mine, ranks if trainer.is_global_zero else None)
        return {"step_open": self.epoch_loop.step_open, **self._extent(), "buckets": self._bucket_order, "ranks": ranks}

    def _load_combined_loader_states(self) -> None:
        """Lightning calls this before it makes an iterator that `start_epoch` replaces: let that one load nothing."""
        if self._plans is not None:
            self._plans.start = len(self._plans)

    def run(self) -> None:
        self.setup_data()
        if self.checkpoint is not None:
            self._find_place(self.checkpoint[SECTION])
        super().run()
        self.after_run()

    def _saved_rank(self) -> dict[str, Any] | None:
        """This rank's part of the checkpoint, unless the work is now shared out differently."""
        ranks = self.checkpoint[SECTION]["ranks"] if self.checkpoint else []
        return ranks[self.trainer.global_rank] if len(ranks) == self.trainer.world_size else None

    def _find_place(self, saved: dict[str, Any]) -> None:
        _Loop.restarting.fset(self, False)  # type: ignore[attr-defined]
        self.on_iteration_done()
        epochs, batches = self.epoch_progress, self.epoch_loop.batch_progress
        for tracker in (batches.total, batches.current):
            tracker.completed = tracker.ready
        was_last = batches.is_last_batch or batches.current.ready == saved["batches"]
        # A run that was cut short by `max_steps` closed its epoch early; if it may go on, the epoch does.
        cut_short = batches.current.ready > 0 and not was_last and not self._out_of_steps
        open_epoch = self.trainer.current_epoch < epochs.current.ready
        finished = epochs.current.ready - (open_epoch or cut_short)
        self._mid_epoch = open_epoch or cut_short
        for progress in (epochs.total, epochs.current):
            vars(progress).update(started=progress.ready, processed=finished, completed=finished)
        self.epoch_loop.step_open = saved["step_open"] and open_epoch

        extent, mine = self._extent(), self._saved_rank()
        compared = ["samples", "batches"] if mine else ["samples"] if self._plans else []
        for unit in compared:
            if extent[unit] != saved[unit]:
                raise InputError(
                    f"cannot resume: the training set now has {extent[unit]} {unit}, and the run had {saved[unit]}. "
                    "Restore the data, or start a new run"
                )
        if mine:
            self._restore_rank(mine)
            self._bucket_order = saved["buckets"]
            set_bucket_order(self.trainer, saved["buckets"])
        else:
            self._share_out_anew(saved, was_last)

    @property
    def _out_of_steps(self) -> bool:
        return 0 <= self.max_steps <= self.epoch_loop.global_step

    def _restore_rank(self, mine: dict[str, Any]) -> None:
        set_running_state(self.trainer, mine)
        self._epoch_generators = mine["epoch_generators"]
        self._set_generators(mine["generators"])

    def _share_out_anew(self, saved: dict[str, Any], was_last: bool) -> None:
        """Keep the position in the epoch, and in a schedule that is measured in epochs."""
        trainer, progress = self.trainer, self.epoch_loop.batch_progress.current
        accumulate, ranks_before = trainer.accumulate_grad_batches, len(saved["ranks"])
        seen = progress.ready * ranks_before * saved["batch_size"]
        position = min(seen // (trainer.world_size * self.batch_size), self.max_batches - 1) // accumulate * accumulate
        progress.increment_by(int(self.max_batches if was_last and self._plans else position) - progress.ready)
        if isinstance(trainer.lightning_module, Task) and (trainer.max_epochs or 0) > 0:
            updates = trainer.current_epoch * math.ceil(self.max_batches / accumulate)
            for config in trainer.lr_scheduler_configs:
                config.scheduler.last_epoch = updates + self._mid_epoch * math.ceil(progress.ready / accumulate)
        seed_rank(self.seed, trainer.global_rank, trainer.global_step)
        if trainer.is_global_zero:
            totals = ranks_before * saved["batch_size"], trainer.world_size * self.batch_size
            batch = "" if totals[0] == totals[1] else (
                f" The total batch is now {totals[1] / totals[0]:g} times its size at the same learning rate; "
                "data.batch_size may change to keep it."
            )  # fmt: skip
            print(
                f"note: the run had {ranks_before} rank(s) and now has {trainer.world_size}, so it is no longer exact: "
                "augmentation, random numbers and each rank's batches differ, this epoch's running metrics restart, "
                f"and up to one update's samples are seen twice.{batch}",
                file=sys.stderr,
            )

    @property
    def done(self) -> bool:
        return not self._mid_epoch and super().done

    def update_restart_stage(self) -> None:
        """`_find_place` has done this."""

    def on_run_start(self) -> None:
        if self.trainer.enable_validation:  # bad validation data must not wait for the first validation
            self.trainer.validating = True
            self.epoch_loop.val_loop.setup_data()
            self.trainer.training = True
        super().on_run_start()

    def on_advance_start(self) -> None:
        if not self._mid_epoch:
            if mine := self._saved_rank():  # the hooks of `on_train_start` may have drawn numbers
                self._set_generators(mine["generators"])
            super().on_advance_start()
            return
        counters = self.epoch_progress.state_dict()
        with _effects_undone(self.trainer, self.checkpoint or {}):
            super().on_advance_start()
        self.epoch_progress.load_state_dict(counters)

    def start_epoch(self, fetcher: _DataFetcher) -> bool:
        """Bring the loader to the epoch's next batch, and say whether this epoch is being resumed."""
        assert self._combined_loader is not None
        resumed, mine = self._mid_epoch, self._saved_rank()
        self._mid_epoch, self.checkpoint = False, None
        done = self.epoch_loop.batch_progress.current.ready if resumed else 0
        if resumed and mine and mine["epoch_generators"]:
            self._set_generators(mine["epoch_generators"])  # a plain loader draws its order from these
        self._epoch_generators = None if self._plans else self._generators()

        if self._plans is not None:
            self._plans.start = done
            iter(fetcher).fetched = done
        elif mine and mine["loaders"] and len(mine["loaders"]) == len(self._loaders):
            self._combined_loader._load_state_dicts(mine["loaders"])
            if not resumed:
                iter(fetcher)  # the state is that of a finished epoch
            iter(fetcher).fetched += done
        elif not (resumed and self.epoch_loop._num_ready_batches_reached()):
            # A stream has lost its first batch to the iterator that Lightning made, so that one stays in use.
            if fetcher.length is not None or self.trainer.current_epoch > 0:
                iter(fetcher)
            for _ in range(done):
                next(fetcher, None)

        if resumed:
            self.trainer._logger_connector._first_loop_iter = False  # or the next batch would reset the logged means
            if mine:
                self._restore_rank(mine)
        return resumed

    def on_advance_end(self) -> None:
        self.epoch_loop.step_open = False
        super().on_advance_end()
