"""Listing folders and reading text files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import InputError

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".ppm", ".pgm", ".tif", ".tiff", ".webp", ".avif")
SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "lost+found")


def _visible_entries(folder: str | Path) -> tuple[list[str], set[str]]:
    """The sorted names in `folder`, and those among them that are folders."""
    names, folders = [], set()
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in SYSTEM_FOLDERS:
                    continue
                names.append(entry.name)
                if entry.is_dir():
                    folders.add(entry.name)
                elif entry.is_symlink() and not entry.is_file():  # it may be a class, and would shift every label
                    raise InputError(f"{entry.path} is a link to {Path(entry).readlink()}, which does not exist")
    except OSError as error:
        raise InputError(f"cannot list {error.filename or folder}: {error.strerror}") from None
    names.sort()
    return names, folders


def list_folders(folder: str | Path) -> list[str]:
    """Sorted names of the folders in `folder`, links to folders included and hidden ones left out."""
    return sorted(_visible_entries(folder)[1])


def _images_under(folder: Path, nested: bool, ancestors: tuple[Path, ...]) -> Iterator[str]:
    names, folders = _visible_entries(folder)
    if (real := folder.resolve()) in ancestors:
        raise InputError(f"{folder} is a link to {real}, a folder that contains it; remove the link")
    for name in names:
        if name not in folders:
            if name.lower().endswith(IMAGE_SUFFIXES):
                yield name
        elif nested:
            yield from (f"{name}/{image}" for image in _images_under(folder / name, nested, (*ancestors, real)))


def list_images(folder: str | Path, *, nested: bool = True) -> Iterator[str]:
    """Paths of the images under `folder`, at any depth if `nested`, relative to it and sorted within each folder."""
    return _images_under(Path(folder), nested, ())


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
