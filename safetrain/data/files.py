"""Listing folders and reading text files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".ppm", ".pgm", ".tif", ".tiff", ".webp")


def _visible_entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            visible = [entry for entry in entries if not entry.name.startswith(".") and entry.name != "__MACOSX"]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from None
    return sorted(visible, key=lambda entry: entry.name)


def list_folders(folder: str | Path) -> list[str]:
    """Sorted names of the folders in `folder`, links to folders included and hidden ones left out."""
    return [entry.name for entry in _visible_entries(folder) if entry.is_dir()]


def list_images(folder: str | Path) -> Iterator[str]:
    """Paths of the images at any depth under `folder`, relative to it, sorted by name within each folder."""
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in list_images(entry.path))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES):
            yield entry.name


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def read_lines(path: str | Path) -> list[tuple[int, str]]:
    """The number and stripped text of each line that is not blank."""
    return [(number, line.strip()) for number, line in enumerate(read_text(path).split("\n"), 1) if line.strip()]


class StringTable:
    """Many strings in two arrays. A list of them would be copied into each loader worker by reference counting."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._bytes = bytearray()
        self._ends = np.fromiter(map(self._append, strings), dtype=np.int64)

    def _append(self, string: str) -> int:
        self._bytes += os.fsencode(string)
        return len(self._bytes)

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> str:
        index = range(len(self))[index]
        return os.fsdecode(bytes(self._bytes[self._ends[index - 1] if index else 0 : self._ends[index]]))
