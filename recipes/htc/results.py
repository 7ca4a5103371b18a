"""From the network's detections to COCO results, whose masks are run-length codes at the original size."""

import math
from collections.abc import Sequence

import numpy as np
from hotcoco import mask as rle
from PIL import Image, ImageDraw

from safetrain.data import read_rgb

from ..overlay import colour, overlay
from .annotations import Record
from .structures import Detections

LEAST_DRAWN_SCORE = 0.3


def _resampling(start: float, end: float, limit: int, cells: int) -> tuple[slice, np.ndarray]:
    """The pixels that a box spans on one axis, and their bilinear weights [pixels, cells] on the mask's grid."""
    span = slice(max(0, math.floor(start)), min(limit, math.ceil(end)))
    places = (np.arange(span.start, span.stop, dtype=np.float32) + 0.5 - start) / (end - start) * cells - 0.5
    return span, np.maximum(0, 1 - np.abs(places[:, None] - np.arange(cells, dtype=np.float32)))


def paste(probabilities: np.ndarray, box: Sequence[float], height: int, width: int) -> Record:
    """A mask sampled at the pixels' centres, with zeros around its grid. Only the box's own pixels are computed."""
    left, top, right, bottom = box
    canvas = np.zeros((height, width), np.uint8, order="F")
    if right > max(left, 0) and bottom > max(top, 0):
        rows, down = _resampling(top, bottom, height, probabilities.shape[0])
        columns, across = _resampling(left, right, width, probabilities.shape[1])
        canvas[rows, columns] = (across @ (down @ probabilities).T >= 0.5).T
    code = rle.encode(canvas)
    return {"size": code["size"], "counts": code["counts"].decode()}


def coco_results(detections: Detections, images: Sequence[Record], category_ids: Sequence[int]) -> list[list[Record]]:
    """Each image's results, best first."""
    boxes, scores, labels = (values.tolist() for values in detections[:3])
    masks = detections.masks.float().cpu().numpy()
    return [
        [
            {
                "image_id": image["id"],
                "category_id": category_ids[label],
                "score": score,
                "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
                "segmentation": paste(mask, box, image["height"], image["width"]),
            }
            for box, score, label, mask in zip(*found)
            if score > 0
        ]
        for image, *found in zip(images, boxes, scores, labels, masks)
    ]


def without(field: str, results: Sequence[Record]) -> list[Record]:
    """Mask results must come without `bbox`, or COCO's evaluation sorts them into sizes by their boxes' areas."""
    copies = [result.copy() for result in results]
    for copy in copies:
        copy.pop(field, None)
    return copies


def picture(image: Record, results: Sequence[Record], names: dict[int, str]) -> Image.Image:
    """The image with its confident results, each in a colour of its own."""
    shown = list(enumerate((result for result in results if result["score"] >= LEAST_DRAWN_SCORE), 1))[::-1]
    instances = np.zeros((image["height"], image["width"]), np.int32)
    for number, result in shown:
        instances[rle.decode(result["segmentation"]) > 0] = number
    drawn = overlay(read_rgb(image["path"], upright=True), instances)
    canvas = ImageDraw.Draw(drawn)
    for number, result in shown:
        x, y, width, height = result["bbox"]
        canvas.rectangle((x, y, x + width, y + height), outline=colour(number), width=1 + max(drawn.size) // 600)
        caption = f"{names[result['category_id']]} {result['score']:.2f}".replace("\n", " ")
        canvas.text(
            (x + 2, y), caption, "white", font_size=max(9, max(drawn.size) // 50), stroke_width=1, stroke_fill="black"
        )
    return drawn
