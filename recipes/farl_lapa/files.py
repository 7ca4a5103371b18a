"""Finding LaPa's photos, and reading the label map and the landmarks of each."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from safetrain import InputError
from safetrain.data import list_images, read_label_map, read_lines

CLASSES = (
    "background", "skin", "left_brow", "right_brow", "left_eye", "right_eye",
    "nose", "upper_lip", "inner_mouth", "lower_lip", "hair",
)  # fmt: skip
LANDMARKS = 106
FIVE_POINTS = [104, 105, 54, 84, 90]  # the pupils, the nose tip and the mouth corners


@dataclass(frozen=True)
class Face:
    name: str
    photo: Path
    points: np.ndarray
    label_map: Path | None = None


def labelled_faces(split: Path) -> list[Face]:
    """A missing file or a bad landmark stops the run here, rather than hours into it."""
    faces = []
    for name in list_images(_images_folder(split)):
        photo = split / "images" / name
        points = read_points(_companion(photo, "landmarks", ".txt", split / "landmarks" / name))
        faces.append(Face(name, photo, points, _companion(photo, "label map", ".png", split / "labels" / name)))
    return faces


def unlabelled_faces(path: Path) -> list[Face]:
    """`path` is a photo, a folder of photos or a split. Landmarks lie beside each photo, or as they do in LaPa."""
    if (path / "images").is_dir():
        path = path / "images"
    folder, names = (path, list(list_images(path))) if path.is_dir() else (path.parent, [path.name])
    if not names:
        raise InputError(f"{path} holds no photos")
    landmarks = folder.absolute().parent / "landmarks"
    files = [_companion(folder / name, "landmarks", ".txt", folder / name, landmarks / name) for name in names]
    return [Face(name, folder / name, read_points(file)) for name, file in zip(names, files)]


def _images_folder(split: Path) -> Path:
    if not (split / "images").is_dir():
        raise InputError(
            f"there is no folder {split / 'images'}; data.root must be the LaPa folder, which holds train, val and test"
        )
    return split / "images"


def _companion(photo: Path, kind: str, suffix: str, *places: Path) -> Path:
    for place in places:
        for file in (place.with_suffix(suffix), place.with_suffix(suffix.upper())):
            if file.is_file():
                return file
    expected = " or ".join(str(place.with_suffix(suffix)) for place in places)
    raise InputError(f"{photo} has no {kind}: there is no file {expected}")


def read_points(path: Path) -> np.ndarray:
    """The five alignment points [5, 2], from a count and then that many `x y`: LaPa's 106, or just the five."""
    numbers = [_number(word, path, line) for line, text in read_lines(path) for word in text.split()]
    if not numbers or numbers[0] not in (LANDMARKS, 5) or len(numbers) != 1 + 2 * numbers[0]:
        found = f"{len(numbers)} numbers, starting with {numbers[0]:g}" if numbers else "no numbers"
        raise InputError(f"{path} must hold the count {LANDMARKS} (or 5) and then that many `x y`; it holds {found}")
    points = np.reshape(numbers[1:], (-1, 2))
    points = points[FIVE_POINTS] if len(points) == LANDMARKS else points
    if (points == points[0]).all():
        raise InputError(f"{path} puts the pupils, nose and mouth on one point, so the face cannot be aligned")
    return points


def _number(word: str, path: Path, line: int) -> float:
    try:
        if math.isfinite(value := float(word)):
            return value
    except ValueError:
        pass
    raise InputError(f"{path}, line {line}: `{word}` is not a finite number such as 12 or 12.5")


def read_labels(path: Path, height: int, width: int) -> np.ndarray:
    """uint8 [height, width], for a photo of that size."""
    labels = read_label_map(path)
    if labels.shape != (height, width):
        raise InputError(f"{path} is {labels.shape[1]} x {labels.shape[0]}, but its photo is {width} x {height}")
    if labels.max() >= len(CLASSES):
        raise InputError(f"{path} holds the label {labels.max()}, but LaPa's labels are 0 to {len(CLASSES) - 1}")
    return labels.astype(np.uint8, copy=False)
