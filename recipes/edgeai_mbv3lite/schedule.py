"""The published learning rate."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class WarmupCosine:
    """A linear warm-up, then a cosine that the warm-up does not shift, changing once in each epoch.

    A run too short for that sets `per_epoch` false, and passes through `virtual_epochs` whatever its length.
    """

    warmup_epochs: int = 5
    first_factor: float = 0.001
    per_epoch: bool = True
    virtual_epochs: int = 50

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        if self.per_epoch:
            epoch, epochs = step // steps_per_epoch, math.ceil(total_steps / steps_per_epoch)
        else:
            epoch, epochs = step * self.virtual_epochs // total_steps, self.virtual_epochs
        if epoch == 0:
            return self.first_factor
        if epoch <= self.warmup_epochs:
            return epoch / self.warmup_epochs
        return (1 + math.cos(math.pi * epoch / epochs)) / 2
