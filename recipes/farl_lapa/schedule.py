"""The published learning rate."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OneDrop:
    """Constant, and times `factor` once `epochs` are done. With no `epochs`, after two thirds of the run."""

    epochs: int | None = 200
    factor: float = 0.1

    def __call__(self, step: int, steps_per_epoch: int, total_steps: int) -> float:
        drop = total_steps * 2 / 3 if self.epochs is None else self.epochs * steps_per_epoch
        return self.factor if step >= drop else 1.0
