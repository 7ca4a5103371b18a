"""Choosing and locking a run's folder, so that it never replaces or shares another run's. Imports no torch."""

import errno
import itertools
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError

LOCK = ".safetrain.lock"
"""Locked while a run lives. It also marks the folder as ours, and names the launcher's job that last used it."""
LAST = Path("checkpoints", "last.ckpt")


class Run(NamedTuple):
    folder: Path
    checkpoint: Path | None = None
    """What to resume."""


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write to {error.filename or 'the run folder'}: {error.strerror}") from None


def fresh_folder(parent: Path, stem: str | None = None) -> Path:
    stem = stem or time.strftime("%Y-%m-%d_%H-%M-%S")
    with _writing():
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            folder = parent / (stem if number == 1 else f"{stem}-{number}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            break
    return folder


def _job() -> str:
    """What stays the same when SLURM or torchrun starts a job again."""
    return os.environ.get("SLURM_JOB_ID") or os.environ.get("TORCHELASTIC_RUN_ID", "")


def _is_restart_of(folder: Path) -> bool:
    restarted = any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return restarted and (folder / LOCK).is_file() and (folder / LOCK).read_text() == _job()


def _holds_results(folder: Path) -> bool:
    """False for what a run of ours left when it was refused or killed before it had anything to keep."""
    if (folder / "config.yaml").exists() and not (folder / LOCK).exists():
        return True
    results = ["checkpoints/*.ckpt", *(["metrics.json", "model.*"] if (folder / LOCK).exists() else [])]
    return any(any(folder.glob(pattern)) for pattern in results)


def _newest(files: list[Path]) -> Path | None:
    return max(files, key=lambda file: file.stat().st_mtime, default=None)


def _choose_fit(parent: Path, folder: Path | None, resume: str | None, config_text: str) -> Run:
    candidates = [folder] if folder else [config.parent for config in parent.glob("*/config.yaml")]
    restarted = [item for item in candidates if _is_restart_of(item)]
    if folder is None:  # one job may train several configs
        restarted = [item for item in restarted if (item / "config.yaml").read_text("utf-8") == config_text]
    if again := _newest([item / LOCK for item in restarted]):
        folder = again.parent
        if (folder / LAST).exists():
            return Run(folder, folder / LAST)

    if resume is None:
        if folder is not None and _holds_results(folder):
            raise InputError(f"{folder} already holds a run; add --resume to continue it, or choose another output_dir")
        return Run(folder or fresh_folder(parent))
    if resume == "":
        if last := _newest([item / LAST for item in candidates if (item / LAST).exists()]):
            return Run(last.parents[1], last)
        if folder is not None and (folder / LOCK).exists() and not _holds_results(folder):
            print(f"note: the run in {folder} ended before its first checkpoint, so it starts again", file=sys.stderr)
            return Run(folder)
        missing = f"there is no {folder / LAST}" if folder else f"no run under {parent} has a checkpoint"
        raise InputError(f"nothing to resume: {missing}. Give the run's output_dir, or leave out --resume")

    checkpoint = Path(resume).expanduser()
    checkpoint = checkpoint / LAST if checkpoint.is_dir() else checkpoint
    if not checkpoint.is_file():
        raise InputError(f"nothing to resume: there is no file {checkpoint}")
    home = checkpoint.absolute().parent.parent
    if folder is None:
        in_place = (home / LOCK).exists() and (home / LAST).resolve() == checkpoint.resolve()
        return Run(home if in_place else fresh_folder(parent), checkpoint)
    if (folder / LAST).exists() and not (folder / LAST).samefile(checkpoint):
        raise InputError(
            f"resuming {checkpoint} in {folder} would replace {folder / LAST}; "
            "move that away, or choose another output_dir"
        )
    if _holds_results(folder) and not folder.samefile(home):
        raise InputError(f"{folder} already holds another run; choose another output_dir")
    return Run(folder, checkpoint)


def choose_run(verb: str, name: str, output_dir: str | None, resume: str | None = None, config_text: str = "") -> Run:
    """Other verbs than `fit` take a new sub-folder of an `output_dir` that already holds a run."""
    folder = None if output_dir is None else Path(output_dir).expanduser()
    with _writing():
        if verb == "fit":
            return _choose_fit(Path("runs", name), folder, resume, config_text)
        if folder is None:
            return Run(fresh_folder(Path("runs", f"{name}-{verb}")))
        return Run(fresh_folder(folder, verb) if _holds_results(folder) else folder)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        # Not `flock`, which forked loader workers would go on holding after their rank is killed.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops the lock when the process ends, however it ends."""
    with _writing():
        folder.mkdir(parents=True, exist_ok=True)
        file = (folder / LOCK).open("a+b", buffering=0)
    with file:
        try:
            _lock(file.fileno())
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(f"another run is using {folder}; stop it, or choose another output_dir") from None
            print(f"note: {folder} cannot be locked against a second run: {error.strerror}", file=sys.stderr)
        with _writing():
            file.truncate(0)
            file.write(_job().encode())
        yield
