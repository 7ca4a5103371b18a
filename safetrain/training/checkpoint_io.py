"""Checkpoint files: whole or absent, made of plain values, and checked when they are read."""

import os
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path, PurePath
from typing import IO, Any

import numpy as np
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO
from omegaconf import DictConfig, ListConfig, OmegaConf

from ..errors import InputError
from ..weights import read_weights

FORMAT = 1
SECTION = "safetrain"
"""The key, in a Lightning checkpoint, of everything that safetrain adds to it."""

_LEAVES = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_HYPER_PARAMETERS = ("hyper_parameters", "datamodule_hyper_parameters")


def replace_file(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Write beside `path`, sync and rename, so that a crash or a full disk leaves the earlier file whole."""
    # A fixed name, so that the next save takes over what a killed one left behind.
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch's zip writer turns the OSError into a RuntimeError
        with suppress(OSError):
            partial.unlink()
        cause = getattr(error, "strerror", None) or getattr(error.__context__, "strerror", None) or error
        kept = "; the earlier one is unchanged" if os.path.isfile(path) else ""  # noqa: PTH113 (it never raises)
        raise InputError(f"cannot write {path}: {cause}{kept}") from None
    with suppress(OSError):  # some systems cannot sync a folder; the rename is atomic there too
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _plain(value: Any, where: str) -> Any:
    if type(value) in _LEAVES or isinstance(value, torch.Tensor):
        return value
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, DictConfig | ListConfig):
        return _plain(OmegaConf.to_container(value, resolve=True), where)
    if type(value) in (list, tuple, set):
        return type(value)(_plain(item, f"{where}[{index}]") for index, item in enumerate(value))
    if isinstance(value, dict):
        # A copy keeps the `_metadata` attribute in which a state dictionary holds its modules' versions.
        result = copy(value) if type(value) in (OrderedDict, Counter) else {}
        result.clear()
        for key, item in value.items():
            result[_plain(key, where)] = _plain(item, f"{where}[{key!r}]")
        return result
    raise InputError(
        f"{where} is a {type(value).__name__}, but a checkpoint holds only tensors and plain values, "
        "so that loading it runs no code. Convert it where it is saved"
    )


def plain_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy that `weights_only=True` loads. Hyper-parameters that are objects are left out: the config builds them."""
    checkpoint = {key: value for key, value in checkpoint.items() if not key.endswith("hparams_type")}
    for key in _HYPER_PARAMETERS:
        if key in checkpoint:
            given, checkpoint[key] = checkpoint[key], {}
            for name, value in given.items():
                with suppress(InputError):
                    checkpoint[key][name] = _plain(value, key)
    return _plain(checkpoint, "checkpoint")


def write_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    content = plain_checkpoint(checkpoint)
    replace_file(path, lambda file: torch.save(content, file))


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Any weight file. One of ours must also be of a known format and match its checksums, which torch ignores."""
    checkpoint = read_weights(path)
    if SECTION not in checkpoint:
        return checkpoint
    if (version := checkpoint[SECTION].get("format")) != FORMAT:
        raise InputError(
            f"{path} has checkpoint format {version}, from a newer safetrain; this one reads format {FORMAT}. "
            "Upgrade safetrain"
        )
    with zipfile.ZipFile(Path(path).expanduser()) as archive:
        if record := archive.testzip():
            raise InputError(f"{path} is damaged: its record {record} does not match its checksum")
    return checkpoint


class SafeCheckpointIO(TorchCheckpointIO):
    """Gives the files of a user's own checkpoint callbacks the same treatment. Remote ones stay with Lightning."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        if "://" in str(path):
            super().save_checkpoint(plain_checkpoint(checkpoint), path, storage_options)
        else:
            write_checkpoint(checkpoint, Path(path))

    def load_checkpoint(self, path: str | Path, *_: Any, **__: Any) -> dict[str, Any]:
        return read_checkpoint(path)
