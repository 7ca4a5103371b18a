"""Instance segmentation with Hybrid Task Cascade."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision.models.detection import MaskRCNN_ResNet50_FPN_Weights

from safetrain import InputError, Task
from safetrain.weights import load_by_key

from ..overlay import output_path
from ..pretrained import RANDOM, pretrained_state
from .annotations import Record
from .data import CocoData
from .metric import KINDS, CocoAP
from .network import Exported, HybridTaskCascade
from .results import coco_results, picture, without
from .samples import PADDING_UNIT, WITHOUT_STUFF
from .structures import EvaluationBatch, TrainingBatch

Results = list[list[Record]]


def coco_categories() -> dict[int, str]:
    names = MaskRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    return {category: name for category, name in enumerate(names) if category and name != "N/A"}


class InstanceSegmentation(Task):
    """`categories`, from id to name in order of label, come from the training set and travel in the checkpoint.

    A parameter whose name holds a word of `no_decay` has no weight decay.
    """

    headline = "val/mask_ap"
    network: HybridTaskCascade

    def __init__(self, *, pretrained: str, no_decay: Sequence[str] = (), pictures: bool = True, **common: Any) -> None:
        super().__init__(**common)
        self.pretrained, self.no_decay, self.writes_pictures = pretrained, no_decay, pictures
        self.categories: dict[int, str] = {}
        self._upstream_names: list[str] = []  # upstream's checkpoints have names but no ids

    @property
    def data(self) -> CocoData:
        return self.trainer.datamodule  # type: ignore[attr-defined]

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise InputError(
                f"half precision cannot hold a box; use trainer.precision={self.trainer.precision[:-4]}mixed"
            )

    def _require_categories(self, split: str) -> None:
        """Take the split's categories if we have none yet, and otherwise demand that they mean the same."""
        annotations = self.data.annotations(split)
        if not self.categories:
            if (count := len(annotations.categories)) != self.network.num_classes:
                raise InputError(f"{annotations.path} lists {count} categories; set model.num_classes={count}")
            if self._upstream_names not in ([], list(annotations.categories.values())):
                raise InputError(f"{annotations.path} must list, in order of id, the classes {self._upstream_names}")
            self.categories = annotations.categories
        for category, name in annotations.categories.items():
            if self.categories.get(category) != name:
                known = f"knows it as `{self.categories[category]}`" if category in self.categories else "lacks it"
                raise InputError(f"category {category} is `{name}` in {annotations.path}, but the model {known}")

    def on_train_start(self) -> None:
        super().on_train_start()
        self._require_categories("train")
        if self.categories != self.data.annotations("train").categories:
            raise InputError(f"{self.data.annotations('train').path} lacks categories that this run began with")
        if self.trainer.enable_validation:  # now, rather than after an epoch
            self._require_categories("val")

    def on_predict_start(self) -> None:
        super().on_predict_start()
        if self.data.predict_path is None or not self.categories:
            self._require_categories("val")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["categories"] = self.categories

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.categories = checkpoint.get("categories", {})

    def load_pretrained(self) -> None:
        """The weights are either an image classifier, for the backbone, or a whole detector with upstream's keys."""
        state = pretrained_state(self.pretrained, "task.pretrained")
        if state is None:
            if getattr(self.network.backbone, "frozen", False):
                raise InputError(
                    f"task.pretrained={RANDOM} would freeze random weights; add model.backbone.frozen=false"
                )
        elif any("roi_head." in key for key in state):
            self._load_detector(state, fine_tuning=True)
        else:
            self.network.backbone.load_classifier(state)

    def _load_detector(self, state: dict[str, Tensor], *, fine_tuning: bool = False) -> None:
        """`fine_tuning` allows another number of classes, whose layers stay fresh, and no semantic head."""
        own = self.network.state_dict()
        state = {
            key.removeprefix("module.").removeprefix("network."): value
            for key, value in state.items()
            if not key.endswith("relative_position_index")
        }
        if fine_tuning and self.network.roi_head.semantic_head is None:
            state = {key: value for key, value in state.items() if ".semantic_head." not in key}
        for key in own if fine_tuning else ():
            per_class = ".fc_cls." in key or (".mask_head." in key and ".conv_logits." in key)
            if per_class and key in state and len(state[key]) != len(own[key]):
                state[key] = own[key]
        load_by_key(self.network, state)

    def load_upstream(self, checkpoint: dict[str, Any]) -> None:
        self._load_detector(checkpoint.get("state_dict", checkpoint))
        coco = coco_categories()
        self._upstream_names = list(checkpoint.get("meta", {}).get("CLASSES") or ())
        if self.network.num_classes == len(coco) and self._upstream_names in ([], list(coco.values())):
            self.categories = coco

    def parameter_groups(self) -> list[dict[str, Any]]:
        decayed: list[Tensor] = []
        spared: list[Tensor] = []
        for name, parameter in self.network.named_parameters():
            if parameter.requires_grad:
                (spared if any(word in name for word in self.no_decay) else decayed).append(parameter)
        return [{"params": decayed}, *([{"params": spared, "weight_decay": 0.0}] if spared else [])]

    def losses(self, batch: TrainingBatch) -> dict[str, Tensor]:
        if batch.truths.stuff is None and self.network.roi_head.semantic_head is not None:
            raise InputError(f"data.stuff_maps is false. {WITHOUT_STUFF}")
        return self.network(*batch)

    def infer(self, batch: EvaluationBatch) -> Results:
        network: Any = self.evaluated
        return coco_results(network.detect(batch.views), batch.images, list(self.categories))

    def build_metric(self) -> CocoAP:
        self._require_categories("val")
        return CocoAP(self.categories)

    def score(self, metric: CocoAP, batch: EvaluationBatch, predictions: Results) -> None:
        metric.update(batch.images, [result for results in predictions for result in results])

    def draw(self, batch: EvaluationBatch, predictions: Results, index: int) -> Image.Image | None:
        return picture(batch.images[index], predictions[index], self.categories) if index < len(predictions) else None

    def write_predictions(self, batch: EvaluationBatch, predictions: Results, folder: Path) -> list[Any]:
        for image, results in zip(batch.images, predictions) if self.writes_pictures else ():
            path = output_path(folder / "overlays", image["file_name"], ".jpg")
            picture(image, results, self.categories).save(path, quality=90)
        fields = ("id", "file_name", "width", "height")
        return [({key: image[key] for key in fields}, results) for image, results in zip(batch.images, predictions)]

    def write_prediction_summary(self, records: list[Any], folder: Path) -> None:
        records = sorted(records, key=lambda record: record[0]["id"])
        results = [result for _, found in records for result in found]
        files: dict[str, Any] = {field: without(unwanted, results) for field, unwanted in KINDS.values()}
        categories = [{"id": category, "name": name} for category, name in self.categories.items()]
        files["images"] = {"images": [image for image, _ in records], "categories": categories}
        for name, content in files.items():
            (folder / f"{name}.json").write_text(json.dumps(content) + "\n")

    def exported(self) -> nn.Module:
        network: Any = self.evaluated
        return Exported(network)

    def example_inputs(self, data: CocoData) -> tuple[Tensor, ...]:
        """A square canvas, which holds an image of the test size either way up."""
        if len(data.framings) > 1:
            raise InputError("an export takes one view of each image; leave out data.test_augmentation")
        long = max(data.framings[0][:2])
        side = long + -long % PADDING_UNIT
        return torch.zeros(2, side, side, 3, dtype=torch.uint8), torch.full((2, 2), float(side))
