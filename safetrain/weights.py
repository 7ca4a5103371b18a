"""Loading weight files without running code from them, and with errors that name the cause."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .errors import InputError


def read_weights(path: str | Path) -> dict[str, Any]:
    """The content of a `torch.save` or safetensors file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    try:
        content = torch.load(str(path), map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or anywhere between
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise InputError(
                f"{path} holds a {foreign[1]}, and loading more than tensors and plain values could run code. "
                "If you trust the file, load it yourself and save only its weights"
            ) from None
        if isinstance(error, PermissionError):
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        raise InputError(f"{path} is damaged, or is not a file of weights ({type(error).__name__})") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a dictionary of weights")
    return content


def load_by_key(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Load `state`, which must hold exactly the module's keys and shapes, give or take DDP's `module.` prefix."""
    state = {key.removeprefix("module."): value for key, value in state.items()}
    own = module.state_dict()
    problems = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [
            f"{key} {list(state[key].shape)}, not {list(value.shape)}"
            for key, value in own.items()
            if key in state and state[key].shape != value.shape
        ],
    }
    if any(problems.values()):
        summary = "; ".join(f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys)
        raise InputError(
            f"the weights do not fit this {type(module).__name__}: {summary}. "
            "Give the settings they were trained with; without data.root the model is the demo's"
        )
    module.load_state_dict(state, strict=False)
