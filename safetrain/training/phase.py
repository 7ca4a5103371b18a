"""A distinct form of the training step, for the preflight to rehearse."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Phase:
    """During the rehearsal `current_epoch`, `global_step` and the step's `batch_idx` take the values given here.

    `prepare` sets any other state that the phase needs. Whatever it changes on the module is put back afterwards.
    """

    name: str
    epoch: int = 0
    batch_idx: int = 0
    global_step: int = 0
    prepare: Callable[[], None] | None = None
