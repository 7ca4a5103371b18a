"""The learning rate that HTC and FaRL share."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class WarmupDecay:
    """A linear warm-up, and a tenth of the rate after each of `decay_epochs`.

    With `virtual_epochs`, the run passes through that many epochs whatever its length.
    """

    decay_epochs: Sequence[int]
    warmup_steps: int = 500
    first_factor: float = 0.001
    virtual_epochs: int | None = None

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        epoch = step * self.virtual_epochs // total_steps if self.virtual_epochs else step // steps_per_epoch
        warmed = min(1, step / self.warmup_steps) if self.warmup_steps else 1
        return (self.first_factor + (1 - self.first_factor) * warmed) * 0.1 ** sum(
            epoch >= at for at in self.decay_epochs
        )
