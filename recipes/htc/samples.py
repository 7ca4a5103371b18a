"""Loading, resizing and batching images and their truths."""

import random
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import cv2
import numpy as np
import torch
from hotcoco import mask as rle
from torch import Tensor
from torch.utils.data import Dataset

from safetrain import InputError
from safetrain.data import StringTable, list_images, read_label_map, read_rgb

from .annotations import Annotations, Record
from .structures import STUFF_CLASSES, STUFF_STRIDE, UNLABELLED, EvaluationBatch, TrainingBatch, Truths, View

PADDING_UNIT = 32
SMALLEST_SIDE = 32
WITHOUT_STUFF = "To train without the semantic head, which alone needs stuff maps, give model.semantic=false"


class Resized(NamedTuple):
    pixels: np.ndarray  # [H, W, 3]
    scale: tuple[float, float]
    flipped: bool


class TrainingSample(NamedTuple):
    image: Resized
    boxes: np.ndarray  # [G, 4]
    labels: np.ndarray  # [G]
    masks: list[np.ndarray]  # each [H, W]
    stuff: np.ndarray | None  # [H / 8, W / 8]


class EvaluationSample(NamedTuple):
    views: list[Resized]
    image: Record


def _warp(
    array: np.ndarray, size: tuple[int, int], flipped: bool, interpolation: int = cv2.INTER_NEAREST
) -> np.ndarray:
    resized = cv2.resize(array, size, interpolation=interpolation)
    return cv2.flip(resized, 1) if flipped else resized


def resize(pixels: np.ndarray, long: int, short: int, flipped: bool = False) -> Resized:
    """As large as fits both limits, with the aspect kept."""
    height, width = pixels.shape[:2]
    factor = min(max(long, short) / max(height, width), min(long, short) / min(height, width))
    size = (max(1, int(width * factor + 0.5)), max(1, int(height * factor + 0.5)))
    return Resized(_warp(pixels, size, flipped, cv2.INTER_LINEAR), (size[0] / width, size[1] / height), flipped)


def _require_size(array: np.ndarray, image: Record, path: Path) -> np.ndarray:
    if array.shape[:2] != (image["height"], image["width"]):
        raise InputError(
            f"{path} is {array.shape[1]} x {array.shape[0]} (an image counts after its EXIF rotation), "
            f"but its annotations say {image['width']} x {image['height']}"
        )
    return array


def _read_pixels(path: Path) -> np.ndarray:
    return np.asarray(read_rgb(path, upright=True))


def _is_target(annotation: Record, image: Record) -> bool:
    x, y, width, height = annotation["bbox"]
    visible = min(x + width, image["width"]) > max(x, 0) and min(y + height, image["height"]) > max(y, 0)
    flagged = annotation["iscrowd"] or annotation["ignore"]
    return visible and not flagged and annotation["area"] > 0 and min(width, height) >= 1


def _require_images(folder: Path, names: Sequence[str], annotations: Annotations) -> None:
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(f"{len(missing)} image(s) of {annotations.path} are not in {folder} (first: {missing[0]})")


def _find_stuff_maps(folder: Path, names: Sequence[str]) -> StringTable:
    found = {
        name[:-4]: name for name in (list_images(folder) if folder.is_dir() else ()) if name.lower().endswith(".png")
    }
    stems = [str(PurePosixPath(name).with_suffix("")) for name in names]
    if missing := [stem for stem in stems if stem not in found]:
        raise InputError(
            f"{len(missing)} of {len(stems)} training images have no stuff map in {folder} (first: {missing[0]}.png). "
            f"Unpack COCO-Stuff's stuffthingmaps_trainval2017.zip into {folder.parent}. {WITHOUT_STUFF}"
        )
    return StringTable(found[stem] for stem in stems)


class TrainingSet(Dataset):
    """The images that have an annotation, each at a random one of `short_sides` and flipped half of the time."""

    def __init__(
        self, annotations: Annotations, folder: Path, stuff_folder: Path | None, long_side: int, short_sides: range
    ) -> None:
        self.annotations, self.folder, self.stuff_folder = annotations, folder, stuff_folder
        self.long_side, self.short_sides = long_side, short_sides
        self.label_of = {category: label for label, category in enumerate(annotations.categories)}
        self.kept = np.flatnonzero((annotations.counts > 0) & (annotations.sizes.min(1) >= SMALLEST_SIDE))
        self.landscape = np.greater(*annotations.sizes[self.kept].T)
        names = [annotations.names[index] for index in self.kept.tolist()]
        _require_images(folder, names, annotations)
        self.stuff_names = StringTable([]) if stuff_folder is None else _find_stuff_maps(stuff_folder, names)

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> TrainingSample:
        image = self.annotations[self.kept[index]]
        path = self.folder / image["file_name"]
        pixels = _require_size(_read_pixels(path), image, path)
        resized = resize(pixels, self.long_side, random.choice(self.short_sides), flipped=random.random() < 0.5)
        size, flipped = (resized.pixels.shape[1], resized.pixels.shape[0]), resized.flipped

        targets = [annotation for annotation in image["annotations"] if _is_target(annotation, image)]
        corners = np.array([target["bbox"] for target in targets], dtype=np.float64).reshape(-1, 2, 2).cumsum(1)
        corners = (corners * resized.scale).clip(0, size)  # [G, corner, axis]
        if flipped:
            corners[:, :, 0] = size[0] - corners[:, ::-1, 0]
        labels = np.array([self.label_of[target["category_id"]] for target in targets], dtype=np.int64)
        masks = [_warp(rle.decode(self.annotations.run_lengths(image, target)), size, flipped) for target in targets]
        stuff = None
        if self.stuff_folder is not None:
            labelled = _read_stuff(self.stuff_folder / self.stuff_names[index], image)
            stuff = _warp(labelled, size, flipped)[::STUFF_STRIDE, ::STUFF_STRIDE]
        return TrainingSample(resized, corners.reshape(-1, 4), labels, masks, stuff)


def _read_stuff(path: Path, image: Record) -> np.ndarray:
    stuff = _require_size(read_label_map(path), image, path)
    if len(strays := stuff[(stuff >= STUFF_CLASSES) & (stuff != UNLABELLED)]):
        raise InputError(f"{path} holds the value {strays[0]}; a stuff map holds 0 to {STUFF_CLASSES - 1}, or 255")
    return stuff.astype(np.uint8)


Framing = tuple[int, int, bool]
"""The long side, the short side, and whether to flip."""


class EvaluationSet(Dataset):
    """Every image of an annotation file, with its truths as run-length codes."""

    def __init__(self, annotations: Annotations, folder: Path, framings: Sequence[Framing]) -> None:
        self.annotations, self.folder, self.framings = annotations, folder, framings
        _require_images(folder, [annotations.names[index] for index in range(len(annotations))], annotations)

    def __len__(self) -> int:
        return len(self.annotations)

    def __getitem__(self, index: int) -> EvaluationSample:
        image = self.annotations[index]
        path = self.folder / image["file_name"]
        pixels = _require_size(_read_pixels(path), image, path)
        for annotation in image["annotations"]:
            annotation["segmentation"] = self.annotations.run_lengths(image, annotation)
        return EvaluationSample([resize(pixels, *framing) for framing in self.framings], {**image, "path": str(path)})


class UnlabelledSet(Dataset):
    """One image or a folder of them, numbered from 1 in order of name."""

    def __init__(self, path: Path, framings: Sequence[Framing]) -> None:
        self.framings = framings
        self.folder = path if path.is_dir() else path.parent
        self.names = StringTable(list_images(path) if path.is_dir() else [path.name])
        if not len(self.names):
            raise InputError(f"there are no images in {path}")

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> EvaluationSample:
        path = self.folder / self.names[index]
        pixels = _read_pixels(path)
        height, width = pixels.shape[:2]
        image = {"id": index + 1, "file_name": self.names[index], "width": width, "height": height, "path": str(path)}
        return EvaluationSample([resize(pixels, *framing) for framing in self.framings], image)


def _padded(arrays: Sequence[np.ndarray], shape: Sequence[int], dtype: type, fill: int = 0) -> Tensor:
    stacked: np.ndarray = np.full((len(arrays), *shape), fill, dtype)
    for slot, array in zip(stacked, arrays):
        slot[tuple(map(slice, array.shape))] = array
    return torch.from_numpy(stacked)


def _view(images: Sequence[Resized]) -> View:
    sizes = np.array([image.pixels.shape[1::-1] for image in images])
    width, height = sizes.max(0) + -sizes.max(0) % PADDING_UNIT
    pixels = _padded([image.pixels for image in images], (height, width, 3), np.uint8)
    scales = torch.tensor([image.scale for image in images], dtype=torch.float32)
    return View(pixels, torch.from_numpy(sizes).float(), scales)


def training_batch(samples: Sequence[TrainingSample]) -> TrainingBatch:
    view = _view([sample.image for sample in samples])
    _, height, width, _ = view.pixels.shape
    counts = torch.tensor([len(sample.labels) for sample in samples])
    most = max(1, int(counts.max()))
    maps = [sample.stuff for sample in samples if sample.stuff is not None]
    truths = Truths(
        boxes=_padded([sample.boxes for sample in samples], (most, 4), np.float32),
        labels=_padded([sample.labels for sample in samples], (most,), np.int64),
        valid=torch.arange(most) < counts[:, None],
        masks=_padded([mask for sample in samples for mask in sample.masks], (height, width), np.uint8),
        stuff=_padded(maps, (height // STUFF_STRIDE, width // STUFF_STRIDE), np.uint8, UNLABELLED) if maps else None,
    )
    return TrainingBatch(view, truths)


def evaluation_batch(samples: Sequence[EvaluationSample]) -> EvaluationBatch:
    views = [_view(same)._replace(flipped=same[0].flipped) for same in zip(*(sample.views for sample in samples))]
    return EvaluationBatch(views, [sample.image for sample in samples])
