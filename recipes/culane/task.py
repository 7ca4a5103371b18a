"""Lane detection as segmentation into four slots, each with a flag for whether its lane exists."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from safetrain import InputError, Task
from safetrain.data import read_rgb
from safetrain.weights import load_by_key

from ..overlay import colour, output_path
from ..pretrained import pretrained_state
from .data import CULaneData
from .decode import find_lanes, resize_logits
from .frames import IGNORED
from .lanes import FRAME_HEIGHT, FRAME_WIDTH, SLOTS, Lane, lanes_name, write_lanes
from .metric import LaneF1
from .network import LaneNetwork

Predictions = list[dict[int, Lane]]
"""For each image, its lanes by slot."""


def _scaled(lane: Lane, picture: Image.Image) -> Lane:
    return lane * np.divide(picture.size, (FRAME_WIDTH, FRAME_HEIGHT))


def _draw_lanes(picture: Image.Image, lanes: dict[int, Lane], truth: list[Lane]) -> Image.Image:
    """Predictions in their slots' colours, under thin white lines for the truth."""
    canvas = ImageDraw.Draw(picture)
    strokes = [(lane, colour(slot), 10) for slot, lane in lanes.items()] + [(lane, (255,) * 3, 3) for lane in truth]
    for lane, fill, width in strokes:
        width = max(1, width * picture.width // FRAME_WIDTH)
        canvas.line(_scaled(lane, picture).ravel().tolist(), fill, width, joint="curve")
    return picture


class LaneDetection(Task):
    """`published_batch` is the batch over all processes that the config's learning rate was chosen for."""

    headline = "val/f1"
    network: LaneNetwork
    class_weights: Tensor

    def __init__(
        self,
        *,
        pretrained: str,
        background_weight: float = 0.4,
        existence_weight: float = 0.1,
        published_batch: int | None = None,
        **common: Any,
    ) -> None:
        super().__init__(**common)
        self.pretrained, self.existence_weight, self.published_batch = pretrained, existence_weight, published_batch
        self.register_buffer("class_weights", torch.tensor([background_weight] + [1.0] * SLOTS), persistent=False)

    def on_train_start(self) -> None:
        super().on_train_start()
        trainer: Any = self.trainer
        batch = trainer.datamodule.batch_size * trainer.world_size * trainer.accumulate_grad_batches
        if self.published_batch not in (None, batch) and trainer.is_global_zero:
            print(
                f"note: each update takes {batch} frames and the published run's took {self.published_batch}; "
                "match it with trainer.devices or data.batch_size, or scale optimizer.lr in proportion",
                file=sys.stderr,
            )

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits, existence = self.network(batch["images"].to(self.dtype))
        masks = batch["masks"].long()
        logits = resize_logits(logits, masks.shape[1:])
        return {
            "segmentation": F.cross_entropy(logits, masks, self.class_weights, ignore_index=IGNORED),
            "existence": self.existence_weight * F.binary_cross_entropy_with_logits(existence, batch["existence"]),
        }

    def infer(self, batch: dict[str, Any]) -> Predictions:
        logits, existence = self.evaluated(batch["images"].to(self.dtype))
        return find_lanes(resize_logits(logits, batch["images"].shape[2:]), existence)

    def build_metric(self) -> LaneF1:
        return LaneF1()

    def score(self, metric: LaneF1, batch: dict[str, Any], predictions: Predictions) -> None:
        metric.update([list(lanes.values()) for lanes in predictions], batch["lanes"], batch["categories"])

    def draw(self, batch: dict[str, Any], predictions: Predictions, index: int) -> Image.Image | None:
        if index >= len(predictions):
            return None
        return _draw_lanes(read_rgb(**batch["sources"][index]), predictions[index], batch["lanes"][index]).reduce(2)

    def write_predictions(self, batch: dict[str, Any], predictions: Predictions, folder: Path) -> list[Any]:
        for name, source, lanes in zip(batch["names"], batch["sources"], predictions):
            picture = read_rgb(**source)
            write_lanes(output_path(folder, lanes_name(name), ""), (_scaled(lane, picture) for lane in lanes.values()))
            _draw_lanes(picture, lanes, []).save(output_path(folder, name, ".overlay.jpg"), quality=90)
        return []

    def load_pretrained(self) -> None:
        if (state := pretrained_state(self.pretrained, "task.pretrained")) is not None:
            unused = ("fc.",) if hasattr(self.network.backbone, "layer4") else ("fc.", "layer4.")
            kept = {key: value for key, value in state.items() if not key.removeprefix("module.").startswith(unused)}
            try:
                load_by_key(self.network.backbone, kept)
            except InputError as error:
                raise InputError(f"task.pretrained={self.pretrained} must be a torchvision ResNet; {error}") from None

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        state = checkpoint.get("model", checkpoint)
        load_by_key(self.network, {key.replace("aux_head.", "lane_classifier."): state[key] for key in state})

    def example_inputs(self, data: CULaneData) -> tuple[Tensor, ...]:
        return (torch.zeros(2, 3, *data.image_size),)
