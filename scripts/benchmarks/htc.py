"""Baselines for the HTC recipes: a plain training step, and pycocotools' evaluation."""

import contextlib
import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from safetrain.recipes.htc.annotations import Record
from safetrain.recipes.htc.metric import FIGURES, KINDS, CocoAP
from safetrain.recipes.htc.results import without
from safetrain.recipes.htc.structures import TrainingBatch
from safetrain.recipes.htc.task import InstanceSegmentation, coco_categories

HEIGHT, WIDTH = 480, 640


def plain_step(task: InstanceSegmentation, device: torch.device) -> Callable[[TrainingBatch], None]:
    """The default memory layout, an unfused optimizer, and every loss read back for the log."""
    network = task.network.to(device, memory_format=torch.contiguous_format).train()
    network.backbone.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    optimizer = task.build_optimizer(task.parameter_groups(), fused=None)
    # The work depends on the proposals, so the weights must follow the recipe's own rates.
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: task.schedule(step, 1000, 1_000_000))
    log: dict[str, float] = {}

    def step(batch: TrainingBatch) -> None:
        losses = network(*batch)
        log.update({name: loss.item() for name, loss in losses.items()})
        optimizer.zero_grad()
        sum(losses.values()).backward()
        optimizer.step()
        scheduler.step()
        assert all(map(math.isfinite, log.values())), "a model that has diverged does less work"

    return step


def _blob(rng: np.random.Generator) -> np.ndarray:
    """A polygon [24, 2] between 8 and 300 pixels across."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    radii = np.exp(rng.uniform(np.log(4), np.log(150))) * rng.uniform(0.6, 1, (24, 1)) * rng.uniform(0.5, 1, 2)
    return rng.uniform(20, (WIDTH - 20, HEIGHT - 20)) + radii * np.stack([np.cos(angles), np.sin(angles)], 1)


def _instance(image: int, category: int, points: np.ndarray) -> tuple[Record, list[float]]:
    polygon = points.clip(0, (WIDTH, HEIGHT)).round(2).flatten().tolist()
    [code] = rle.frPyObjects([polygon], HEIGHT, WIDTH)
    segmentation = {"size": code["size"], "counts": code["counts"].decode()}
    box = rle.toBbox(code).tolist()
    return {"image_id": image, "category_id": int(category), "bbox": box, "segmentation": segmentation}, polygon


def generated_image(number: int) -> tuple[Record, list[Record]]:
    """An image with about 7 truths, 1% of them crowds, and 100 results: near misses, and strays with lower scores."""
    rng = np.random.default_rng(number)
    present = rng.choice(list(coco_categories()), 12)
    shapes = [(rng.choice(present[:3]), _blob(rng)) for _ in range(rng.geometric(1 / 8) - 1)]
    annotations = []
    for category, points in shapes:
        truth, polygon = _instance(number, category, points)
        truth |= {"area": float(rle.area(truth["segmentation"])), "iscrowd": int(rng.random() < 0.01)}
        annotations.append(truth if truth["iscrowd"] else truth | {"segmentation": [polygon]})
    results = []
    for category, points in (3 * shapes)[:100]:
        error = rng.uniform(0.01, 0.2)
        moved = points + np.ptp(points, axis=0) * error * (rng.normal(size=2) + rng.normal(0, 0.3, points.shape))
        results.append(_instance(number, category, moved)[0] | {"score": round(rng.uniform(0.3, 1) - error, 3)})
    while len(results) < 100:
        results.append(_instance(number, rng.choice(present), _blob(rng))[0] | {"score": round(rng.beta(1, 8), 3)})
    return {"id": number, "width": WIDTH, "height": HEIGHT, "annotations": annotations}, results


def metric_pair(images: int = 500) -> tuple[Callable[[], object], Callable[[], object]]:
    """Ours, fed one image at a time as in validation, and pycocotools. Each gives box and mask figures in percent."""
    generated = [generated_image(number) for number in range(1, images + 1)]
    categories = coco_categories()

    def ours() -> dict[str, float]:
        metric = CocoAP(categories)
        for image, results in generated:
            metric.update([image], results)
        return {name: float(value) for name, value in metric.compute().items()}

    def reference() -> dict[str, float]:
        annotations = (annotation for image, _ in generated for annotation in image["annotations"])
        results = [result for _, found in generated for result in found]
        figures: dict[str, Any] = {}
        with contextlib.redirect_stdout(io.StringIO()):
            truths = COCO()
            truths.dataset = {
                "info": {},
                "images": without("annotations", [image for image, _ in generated]),
                "annotations": [{**annotation, "id": number} for number, annotation in enumerate(annotations, 1)],
                "categories": [{"id": category, "name": name} for category, name in categories.items()],
            }
            truths.createIndex()
            for kind, (field, unwanted) in KINDS.items():
                evaluation = COCOeval(truths, truths.loadRes(without(unwanted, results)), field)
                evaluation.evaluate()
                evaluation.accumulate()
                evaluation.summarize()
                figures |= {f"{kind}_{name}": 100 * float(value) for name, value in zip(FIGURES, evaluation.stats)}
        return figures

    return ours, reference
