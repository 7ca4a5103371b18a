"""Writing and loading a run's checkpoints."""

from pathlib import Path

from lightning import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint

from ..weights import load_by_key, read_weights
from .task import Task


def checkpoint_callbacks(folder: Path, headline: str | None) -> list[Callback]:
    options = {"dirpath": folder, "enable_version_counter": False}
    return [
        ModelCheckpoint(filename="last", **options),
        ModelCheckpoint(filename="best", monitor=headline, mode="max", **options),
    ]


def load_for_evaluation(module: LightningModule, path: str) -> None:
    """Load the weights of one of our checkpoints, or of one that the setup's original code wrote."""
    checkpoint = read_weights(path)
    if isinstance(module, Task) and "pytorch-lightning_version" not in checkpoint:
        module.load_upstream(checkpoint)
        module.restart_average()
    else:
        module.on_load_checkpoint(checkpoint)
        load_by_key(module, checkpoint.get("state_dict", checkpoint))
