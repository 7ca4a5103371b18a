"""Image classification."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor
from torch.nn import functional as F

from safetrain import InputError, Task
from safetrain.weights import load_by_key

from ..pixels import MEAN, STD
from .data import ImageNetData
from .metric import TopK


class Classification(Task):
    headline = "val/top1"

    def __init__(self, *, label_smoothing: float = 0.0, **common: Any) -> None:
        super().__init__(**common)
        self.label_smoothing = label_smoothing

    @property
    def data(self) -> ImageNetData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    @cached_property
    def class_names(self) -> dict[int, str]:
        return {label: name for name, label in self.data.label_of.items()}

    def _require_room_for_labels(self) -> None:
        last_layer = [module for module in self.evaluated.modules() if isinstance(module, torch.nn.Linear)][-1:]
        if last_layer and 1 < last_layer[0].out_features <= max(self.class_names):
            raise InputError(
                f"the data has labels up to {max(self.class_names)}, but the model has "
                f"{last_layer[0].out_features} outputs; set model.num_classes={max(self.class_names) + 1}"
            )

    def on_train_start(self) -> None:
        super().on_train_start()
        self._require_room_for_labels()

    def on_validation_start(self) -> None:
        self._require_room_for_labels()

    def losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        logits = self.network(batch["images"])
        return {"cross_entropy": F.cross_entropy(logits, batch["labels"], label_smoothing=self.label_smoothing)}

    def infer(self, batch: dict[str, Any]) -> Tensor:
        return self.evaluated(batch["images"])

    def build_metric(self) -> TopK:
        return TopK()

    def score(self, metric: TopK, batch: dict[str, Any], predictions: Tensor) -> None:
        metric.update(predictions, batch["labels"])

    def draw(self, batch: dict[str, Any], predictions: Tensor, index: int) -> Image.Image | None:
        if index >= len(predictions):
            return None
        pixels = batch["images"][index].permute(1, 2, 0).cpu() * torch.tensor(STD) + torch.tensor(MEAN)
        picture = Image.fromarray(pixels.round().clamp(0, 255).byte().numpy()).resize((224, 224))
        guess, truth = int(predictions[index].argmax()), int(batch["labels"][index])
        canvas = ImageDraw.Draw(picture)
        canvas.rectangle((0, 204, 224, 224), fill="darkgreen" if guess == truth else "darkred")
        caption = f"{self.class_names.get(guess, guess)} (truth: {self.class_names[truth]})"
        canvas.text((4, 207), caption, fill="white", font_size=12)
        return picture

    def write_predictions(self, batch: dict[str, Any], predictions: Tensor, folder: Path) -> list[Any]:
        scores, labels = predictions.float().softmax(1).topk(min(5, predictions.shape[1]))
        return [
            {"image": name, "labels": best, "classes": [self.class_names.get(label) for label in best], "scores": score}
            for name, best, score in zip(batch["names"], labels.tolist(), scores.tolist())
        ]

    def write_prediction_summary(self, records: list[Any], folder: Path) -> None:
        records = sorted(records, key=lambda record: record["image"])
        (folder / "top5.json").write_text(json.dumps(records, indent=1) + "\n")

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        load_by_key(self.network, checkpoint.get("state_dict", checkpoint))

    def example_inputs(self, data: ImageNetData) -> tuple[Tensor, ...]:
        return (torch.zeros(2, 3, data.image_size, data.image_size),)
