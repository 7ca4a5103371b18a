"""The six published children, and the file in which a search hands on its best paths."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from safetrain import InputError
from safetrain.data import read_text

from .space import OPERATIONS, STAGES, Operations, path_flops

BEST_PATHS = "best_paths.json"


@dataclass(frozen=True)
class Architecture:
    path: Operations
    resolution: int


# As upstream really builds them: its lists say 3 for each stage of one block, where its builder ignores the choice.
PUBLISHED = {
    14: Architecture(((0,), (3, 3), (3, 3), (1,), (3,)), 64),
    43: Architecture(((0,), (3, 1), (3, 1), (3, 3, 3), (3, 3)), 96),
    114: Architecture(((0,), (3, 3), (3, 3), (3, 3, 3), (3, 3)), 160),
    287: Architecture(((0,), (3, 3), (3, 1, 3), (3, 3, 3, 3), (3, 3, 3)), 224),
    481: Architecture(((3, 4, 3, 1), (3, 2, 3, 0), (3, 3, 3, 1, 1), (3, 3, 3, 3), (3, 3, 3, 3)), 224),
    604: Architecture(((3, 3, 2, 3, 3), (3, 2, 3, 2, 3), (3, 2, 3, 2, 3), (3, 3, 2, 2, 3, 3), (3, 3, 2, 3, 3, 3)), 224),
}


def write_best_paths(file: Path, ranking: Iterable[tuple[Operations, float]], resolution: int, demo: bool) -> None:
    """`ranking` is (path, top-1), best first."""
    paths = [{"operations": path, "top1": top1, "flops": path_flops(path)} for path, top1 in ranking]
    rows = ",".join(f"\n  {json.dumps(path)}" for path in paths)
    draft = file.with_suffix(".partial")
    draft.write_text(f'{{"demo": {json.dumps(demo)}, "resolution": {resolution}, "paths": [{rows}\n]}}\n')
    draft.replace(file)


def _is_stage(operations: Any) -> bool:
    if not (isinstance(operations, list) and operations):
        return False
    return all(type(operation) is int and 0 <= operation < len(OPERATIONS) for operation in operations)


def read_best_path(file: Path, place: int) -> Architecture:
    try:
        content = json.loads(read_text(file))
        resolution, paths = content["resolution"], [entry["operations"] for entry in content["paths"]]
    except ValueError as error:
        raise InputError(f"{file} is not JSON: {error}") from None
    except (KeyError, TypeError):
        raise InputError(
            f'{file} must look like {{"resolution": 224, "paths": [{{"operations": [[0], [3, 3], ...]}}]}}'
        ) from None
    if not paths:
        raise InputError(f"{file} lists no path: its search ended before task.distillation_epoch, when ranking begins")
    if not 1 <= place <= len(paths):
        raise InputError(f"child.place is {place}, but {file} has places 1 to {len(paths)}")
    if type(resolution) is not int or resolution < 32:
        raise InputError(f"{file} gives the resolution {json.dumps(resolution)}; it takes a whole number from 32 up")
    path = paths[place - 1]
    if not (isinstance(path, list) and len(path) == len(STAGES) and all(map(_is_stage, path))):
        raise InputError(
            f"path {place} of {file} is {json.dumps(path)}; it takes {len(STAGES)} lists, "
            f"each of one or more operations from 0 to {len(OPERATIONS) - 1}"
        )
    return Architecture(tuple(map(tuple, path)), resolution)


def choose_child(
    published: Literal[14, 43, 114, 287, 481, 604], best_paths: str | None = None, place: int = 1
) -> Architecture:
    """The path at `place` in a search's file or run folder, `best_paths`; without one, a published child."""
    if best_paths is None:
        if place != 1:
            raise InputError("child.place picks a path from child.best_paths, which is not set")
        return PUBLISHED[published]
    file = Path(best_paths).expanduser()
    return read_best_path(file / BEST_PATHS if file.is_dir() else file, place)
