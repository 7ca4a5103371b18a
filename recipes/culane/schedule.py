"""The published learning rate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WarmupPoly:
    """A linear rise from zero, then a polynomial fall to zero."""

    warmup_steps: int = 500
    power: float = 0.9

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        return (max(total_steps - step, 0) / max(total_steps - self.warmup_steps, 1)) ** self.power
