"""A scheduler that follows the steps stands still when its optimizer's step is skipped."""

from collections.abc import Callable
from typing import Any

from lightning import Trainer

from ..rules.patches import Patches
from .updates import Updates, raw


class SchedulerHold:
    def __init__(self, trainer: Trainer, updates: Updates) -> None:
        self.trainer, self.updates = trainer, updates
        self._stepped: set[int] = set()
        self._follows_steps: dict[int, bool] = {}

    def install(self, patches: Patches) -> None:
        # On the class: an attribute of the scheduler itself would go into its checkpoint.
        for kind in {type(config.scheduler) for config in self.trainer.lr_scheduler_configs}:
            patches.wrap(kind, "step", self._step)

    def start_iteration(self) -> None:
        """Code that steps a scheduler by hand does not declare an interval, but the last real update shows it."""
        for config in self.trainer.lr_scheduler_configs:
            if self.updates.moved.get(id(raw(config.scheduler.optimizer))):
                self._follows_steps[id(config.scheduler)] = id(config.scheduler) in self._stepped
        self._stepped.clear()

    def _step(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        self._stepped.add(id(scheduler))
        if self.updates.moved.get(id(raw(scheduler.optimizer))) is False:
            by_hand = not self.trainer.lightning_module.automatic_optimization
            for config in self.trainer.lr_scheduler_configs:
                follows = by_hand and self._follows_steps.get(id(scheduler), not self.trainer.is_last_batch)
                if config.scheduler is scheduler and (config.interval == "step" or follows):
                    return None
        return original(scheduler, *args, **kwargs)
