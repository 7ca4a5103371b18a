"""Face parsing: trained on the warped square, scored on the photo's own pixels."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from safetrain import InputError, Task
from safetrain.data import read_rgb

from ..overlay import output_path, overlay
from ..pretrained import pretrained_state
from .checkpoints import BACKBONES, load_backbone, load_trained
from .data import LaPaData
from .metric import FaceF1
from .network import FaceParser


class FaceParsing(Task):
    """The optimizer's rate is that of the adapters and the head. The ViT's is `backbone_lr_factor` times that."""

    headline = "val/f1"
    network: FaceParser

    def __init__(self, *, pretrained: str = "farl_ep16", backbone_lr_factor: float = 0.1, **common: Any) -> None:
        super().__init__(**common)
        self.pretrained, self.backbone_lr_factor = pretrained, backbone_lr_factor

    def parameter_groups(self) -> list[dict[str, Any]]:
        backbone = self.network.backbone
        new = [*backbone.fpns.parameters(), *self.network.head.parameters()]
        vit = [parameter for parameter in backbone.visual.parameters() if parameter.requires_grad]
        rate = self.build_optimizer([{"params": new}]).defaults["lr"]
        return [{"params": new}, {"params": vit, "lr": rate * self.backbone_lr_factor}]

    def load_pretrained(self) -> None:
        if (state := pretrained_state(self.pretrained, "task.pretrained", BACKBONES)) is not None:
            load_backbone(self.network.backbone, state)

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        load_trained(self.network, checkpoint)

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        if len(batch["images"]) == 1 and not self._shares_statistics():
            raise InputError("data.batch_size must be at least 2: the head normalises a 1x1 map over the batch")
        logits = self.network(batch["images"].permute(0, 3, 1, 2))
        return {"cross_entropy": F.cross_entropy(logits, batch["warped_labels"].long())}

    def _shares_statistics(self) -> bool:
        return isinstance(self.network.head.bottleneck.bn, nn.SyncBatchNorm) and self.trainer.world_size > 1

    def infer(self, batch: dict[str, Any]) -> list[Tensor]:
        """Each photo's labels, as uint8 [H, W]."""
        warp = self.trainer.datamodule.warp  # type: ignore[attr-defined]
        logits = self.evaluated(batch["images"].permute(0, 3, 1, 2))
        faces = zip(logits, batch["alignments"], batch["shapes"])
        return [warp.restore_labels(face, alignment, *shape) for face, alignment, shape in faces]

    def build_metric(self) -> FaceF1:
        return FaceF1()

    def score(self, metric: FaceF1, batch: dict[str, Any], predictions: list[Tensor]) -> None:
        for predicted, truth in zip(predictions, batch["labels"]):
            metric.update(predicted, truth)

    def draw(self, batch: dict[str, Any], predictions: list[Tensor], index: int) -> Image.Image | None:
        if index >= len(predictions):
            return None
        return overlay(read_rgb(batch["photos"][index], upright=True), predictions[index].cpu().numpy())

    def write_predictions(self, batch: dict[str, Any], predictions: list[Tensor], folder: Path) -> list[Any]:
        for name, photo, predicted in zip(batch["names"], batch["photos"], predictions):
            labels = predicted.cpu().numpy()
            Image.fromarray(labels).save(output_path(folder, name, ".labels.png"))
            overlay(read_rgb(photo, upright=True), labels).save(output_path(folder, name, ".overlay.jpg"), quality=90)
        return []

    def example_inputs(self, data: LaPaData) -> tuple[Tensor, ...]:
        return (torch.zeros(2, 3, data.warp.size, data.warp.size),)
