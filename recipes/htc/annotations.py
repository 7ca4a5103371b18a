"""A COCO instances file, checked once and packed so that loader workers share it."""

import json
import math
import pickle
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle

from safetrain import InputError
from safetrain.data import StringTable, read_text

Record = dict[str, Any]


def _whole(value: Any) -> bool:
    return _number(value) and value >= 0 and value % 1 == 0


def _number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _flag(value: Any) -> bool:
    return value in (None, 0, 1)


def _segmentation(value: Any) -> bool:
    if isinstance(value, dict):
        return isinstance(value.get("counts"), list | str)
    return isinstance(value, list) and bool(value) and all(type(ring) is list and not len(ring) % 2 for ring in value)


Rule = tuple[Callable[[Any], bool], str]
WHOLE: Rule = (_whole, "a whole number")
SIDE: Rule = (lambda value: _whole(value) and value > 0, "a whole number above 0")
TEXT: Rule = (lambda value: isinstance(value, str), "a string")
FIELDS: dict[str, dict[str, Rule]] = {
    "categories": {"id": WHOLE, "name": TEXT},
    "images": {"id": WHOLE, "file_name": TEXT, "width": SIDE, "height": SIDE},
    "annotations": {
        "image_id": WHOLE,
        "category_id": WHOLE,
        "bbox": (lambda box: type(box) is list and len(box) == 4 and all(map(_number, box)), "[x, y, width, height]"),
        "area": (_number, "a number"),
        "iscrowd": (_flag, "0 or 1"),
        "ignore": (_flag, "0 or 1"),
        "segmentation": (_segmentation, "a list of polygons [x1, y1, x2, y2, ...] or a run-length code"),
    },
}
INTEGERS = {"id", "image_id", "category_id", "width", "height", "iscrowd", "ignore"}


def _checked(content: Any, section: str, path: Path) -> list[Record]:
    """The records of one section, cut down to the fields that we use."""
    records = content.get(section) if isinstance(content, dict) else None
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise InputError(f"{path} is not a COCO instances file: it has no list of `{section}`")
    for position, record in enumerate(records):
        for field, (fits, expected) in FIELDS[section].items():
            if not fits(record.get(field)):
                found = f"is {record[field]!r:.60}" if field in record else "is missing"
                raise InputError(f"{path}: `{field}` of {section}[{position}] {found}; it must be {expected}")
    # pandas writes 1 as 1.0, and a flag that is absent is 0.
    return [
        {field: int(record.get(field) or 0) if field in INTEGERS else record[field] for field in FIELDS[section]}
        for record in records
    ]


def _by_id(content: Any, section: str, path: Path) -> dict[int, Record]:
    records: dict[int, Record] = {}
    for record in _checked(content, section, path):
        if records.setdefault(record["id"], record) != record:
            raise InputError(f"{path}: two different {section} have the id {record['id']}")
    return dict(sorted(records.items()))


class Annotations:
    """Image records in order of id, each with its `annotations`.

    They are kept as one block of bytes: reference counting would copy Python objects into each worker that read them.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {error.lineno}, column {error.colno} is not JSON: {error.msg}") from None
        self.categories = {key: record["name"] for key, record in _by_id(content, "categories", path).items()}
        images = {key: {**record, "annotations": []} for key, record in _by_id(content, "images", path).items()}
        content.setdefault("annotations", [])  # test-dev's file has none
        for position, annotation in enumerate(_checked(content, "annotations", path)):
            for field, known in (("image_id", images), ("category_id", self.categories)):
                if annotation[field] not in known:
                    raise InputError(f"{path}: annotations[{position}] has the unlisted {field} {annotation[field]}")
            images[annotation["image_id"]]["annotations"].append(annotation)

        self.sizes = np.array([(image["width"], image["height"]) for image in images.values()]).reshape(-1, 2)
        self.names = StringTable(image["file_name"] for image in images.values())
        self.counts = np.array([len(image["annotations"]) for image in images.values()], dtype=np.int64)
        packed = [pickle.dumps(image) for image in images.values()]
        self._bytes, self._starts = b"".join(packed), np.array([0, *accumulate(map(len, packed))])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Record:
        return pickle.loads(self._bytes[self._starts[index] : self._starts[index + 1]])

    def run_lengths(self, image: Record, annotation: Record) -> Record:
        """An annotation's mask as a compressed run-length code, from polygons or from either form of code."""
        shape, segmentation = [image["height"], image["width"]], annotation["segmentation"]
        try:
            if isinstance(segmentation, list):
                if strays := [value for ring in segmentation for value in ring if not _number(value)]:
                    raise ValueError(f"the coordinate {strays[0]!r} is not a finite number")
                rings = [rle.fr_poly(ring, *shape) for ring in segmentation if len(ring) >= 6]
                return rle.merge(rings or [{"size": shape, "counts": [math.prod(shape)]}])
            if segmentation.get("size") != shape:
                raise ValueError(f"its size is {segmentation.get('size')}, but the image's is {shape}")
            if isinstance(counts := segmentation["counts"], list) and sum(counts) != math.prod(shape):
                raise ValueError(f"its runs cover {sum(counts)} of {math.prod(shape)} pixels")
            return rle.merge([{"size": shape, "counts": counts if isinstance(counts, str) else list(map(int, counts))}])
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{self.path}: cannot read a segmentation of image {image['id']}: {error}") from None
