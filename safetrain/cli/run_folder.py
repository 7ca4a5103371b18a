"""Choosing a run's folder so that it never replaces another run's. Imports no torch."""

import itertools
import time
from pathlib import Path

from ..errors import InputError


def fresh_folder(parent: Path, stem: str | None = None) -> Path:
    stem = stem or time.strftime("%Y-%m-%d_%H-%M-%S")
    parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        break
    return folder


def claim_folder(verb: str, name: str, output_dir: str | None) -> Path:
    """Other verbs than `fit` take a new sub-folder of an `output_dir` that already holds a run."""
    try:
        if output_dir is None:
            return fresh_folder(Path("runs", name if verb == "fit" else f"{name}-{verb}"))
        folder = Path(output_dir).expanduser()
        if not (folder / "config.yaml").exists():
            folder.mkdir(parents=True, exist_ok=True)
            return folder
        if verb != "fit":
            return fresh_folder(folder, verb)
    except OSError as error:
        raise InputError(f"cannot write to {error.filename}: {error.strerror}") from None
    raise InputError(f"{folder} already holds a run; add --resume to continue it, or choose another output_dir")
