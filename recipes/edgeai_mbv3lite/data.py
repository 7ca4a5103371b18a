"""ImageNet, with the choice of where training images are decoded and augmented."""

from typing import Any

import torch
from torch.utils.data import DataLoader

from safetrain.data.ahead import AheadLoader

from ..imagenet.data import ImageNetData
from .augmentation import Augmentation
from .on_device import PlannedImages, carry_out, collate_plans


class EdgeAIData(ImageNetData):
    augmentation: Augmentation

    def __init__(self, *, on_device: bool = False, **common: Any) -> None:
        super().__init__(**common)
        self.on_device = on_device

    def _carry_out(self, batch: dict[str, Any], device: torch.device) -> dict[str, Any]:
        return carry_out(batch, self.image_size, device)

    def train_dataloader(self) -> DataLoader:
        if not self.on_device:
            return super().train_dataloader()
        planned = PlannedImages(self.dataset("train"), self.augmentation, self.image_size)
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        return self.training_loader(planned, collate_plans, kind=AheadLoader, finish=self._carry_out, device=device)
