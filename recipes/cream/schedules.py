"""The published learning rates, as factors on the peak rate."""

import math
from dataclasses import dataclass
from typing import Literal


def linear_decay(step: int, steps_per_epoch: int, total_steps: int) -> float:
    return max(0.0, 1 - step / total_steps)


@dataclass(frozen=True)
class RetrainingRate:
    """A linear warm-up and then a decay, changing once in each epoch.

    A run too short for that sets `virtual_epochs`, and passes through so many whatever its length.
    """

    peak: float
    decay: Literal["cosine", "steps"] = "cosine"
    warmup_epochs: int = 3
    first_rate: float = 1e-6
    last_rate: float = 1e-5
    virtual_epochs: int | None = None

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        epochs = self.virtual_epochs or math.ceil(total_steps / steps_per_epoch)
        epoch = step * epochs // total_steps if self.virtual_epochs else step // steps_per_epoch
        if epoch < self.warmup_epochs:
            return self._from(self.first_rate, epoch / self.warmup_epochs)
        if self.decay == "steps":
            return 0.973 ** (epoch // 2.4)
        progress = min(1.0, epoch / (epochs * 500 / 510))  # the last 10 of 510 epochs stay at `last_rate`
        return self._from(self.last_rate, (1 + math.cos(math.pi * progress)) / 2)

    def _from(self, low: float, share: float) -> float:
        """The factor for a rate that is `share` of the way from `low` up to the peak."""
        return share + (1 - share) * low / self.peak
