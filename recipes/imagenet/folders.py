"""Indexing `<split>/<class>/<image>` folders."""

import json
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import Dataset

from safetrain import InputError
from safetrain.data import StringTable, list_folders, list_images, read_rgb, read_text

NO_LABEL = -1


def split_folder(root: Path, split: str) -> Path:
    names = ["train"] if split == "train" else ["val", "validation"]
    for name in names:
        if (root / name).is_dir():
            return root / name
    raise InputError(f"{root} has no `{names[0]}` folder; data.root must hold train/CLASS/* and val/CLASS/*")


def class_names(folder: Path) -> list[str]:
    # Also where some are sorted already: a score on the sorted part alone would look like the real one.
    if loose := next(list_images(folder, nested=False), None):
        raise InputError(
            f"{folder} holds images outside any class folder (first: {loose}). Move each image into a folder named "
            "after its class; for ImageNet's validation set, the devkit's ground truth or LOC_val_solution.csv "
            "gives the classes"
        )
    if names := list_folders(folder):
        return names
    raise InputError(f"{folder} holds no class folders; if it holds an archive for each class, unpack those")


def read_class_index(path: str) -> dict[str, int]:
    """`{"folder": label}`, or the common `{"label": ["folder", "name"]}`."""
    try:
        content = json.loads(read_text(Path(path).expanduser()))
        if all(isinstance(value, list) for value in content.values()):
            content = {value[0]: key for key, value in content.items()}
    except (ValueError, AttributeError, IndexError, TypeError) as error:
        raise InputError(f'{path} must be JSON like {{"n01440764": 0, ...}}: {error}') from None
    labels = {name: str(label).removesuffix(".0") for name, label in content.items()}
    for name, label in labels.items():
        if not label.isdecimal():
            raise InputError(f"{path} gives `{name}` the label `{label}`, which is not a whole number of 0 or more")
    if not labels:
        raise InputError(f"{path} names no class")
    return {name: int(label) for name, label in labels.items()}


def labels_by_folder(root: Path, class_index: str | None) -> dict[str, int]:
    if class_index is not None:
        return read_class_index(class_index)
    validation = class_names(split_folder(root, "val"))
    training = class_names(root / "train") if (root / "train").is_dir() else validation
    if differing := sorted(set(training) ^ set(validation)):
        raise InputError(
            f"train and val under {root} have different classes ({len(differing)} differ, first `{differing[0]}`), "
            "so their labels would not agree. Make the folders match, or give data.class_index"
        )
    return {name: label for label, name in enumerate(training)}


class Images(Dataset):
    """Images as uint8 [H, W, 3]. EXIF rotation is ignored, as it was for every published ImageNet figure."""

    def __init__(self, folder: Path, names: StringTable, labels: np.ndarray, transform: Callable[..., Image.Image]):
        self.folder, self.names, self.labels, self.transform = folder, names, labels, transform

    @classmethod
    def labelled(cls, folder: Path, label_of: dict[str, int], transform: Callable[..., Image.Image]) -> "Images":
        labels = array("q")

        def names() -> Iterator[str]:
            for class_name in class_names(folder):
                if class_name not in label_of:
                    raise InputError(f"data.class_index has no label for {folder / class_name}")
                images = list(list_images(folder / class_name))
                if not images:
                    raise InputError(f"{folder / class_name} holds no images; fill it or remove it")
                labels.extend([label_of[class_name]] * len(images))
                yield from (f"{class_name}/{image}" for image in images)

        return cls(folder, StringTable(names()), np.array(labels), transform)

    @classmethod
    def unlabelled(cls, path: Path, transform: Callable[..., Image.Image]) -> "Images":
        folder, names = (path, list_images(path)) if path.is_dir() else (path.parent, iter([path.name]))
        table = StringTable(names)
        return cls(folder, table, np.full(len(table), NO_LABEL), transform)

    def __len__(self) -> int:
        return len(self.names)

    def path(self, name: str) -> str:
        # Not `folder / name`: pathlib interns each part, and Python 3.12 never frees those.
        return f"{self.folder}/{name}"

    def __getitem__(self, index: int) -> dict[str, Any]:
        name = self.names[index]
        picture = self.transform(read_rgb(self.path(name)))
        return {"images": torch.from_numpy(np.array(picture)), "labels": int(self.labels[index]), "names": name}
