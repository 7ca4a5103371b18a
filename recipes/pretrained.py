"""The weights that a recipe starts from. Training from scratch happens only on request."""

import hashlib
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlparse

import timm
import torch
from torchvision.models import get_weight

from safetrain import InputError
from safetrain.weights import read_weights

RANDOM = "random"


def pretrained_state(source: str | None, setting: str, names: Mapping[str, str] | None = None) -> dict[str, Any] | None:
    """The state dictionary that `source` stands for, or None if it is `random`. Errors name the config key `setting`.

    `source` is one of a recipe's own `names` (each for a URL), a file, a URL, a torchvision name such as
    `ResNet50_Weights.IMAGENET1K_V1`, or a timm name such as `swin_base_patch4_window7_224.ms_in22k`.
    """
    if source == RANDOM:
        return None
    names = names or {}
    location = names.get(source or "", source or "")
    try:
        content = _fetch(location)
    except Exception as error:  # each library and each layer of the network fails in its own way
        raise InputError(
            f"cannot get the pretrained weights {setting}={source}"
            f"{f' from {location}' if source in names else ''}: {error}\n"
            f"Fetch the file yourself and give {setting}=PATH{''.join(f' or {setting}={name}' for name in names)}. "
            f"To train from scratch instead, give {setting}={RANDOM}"
        ) from None
    wrapped = (content[key] for key in ("state_dict", "model") if isinstance(content.get(key), dict))
    return next(wrapped, content)


def _fetch(location: str) -> dict[str, Any]:
    if Path(location).expanduser().is_file():
        return read_weights(location)
    if "://" in location:
        # torch caches by file name alone, which two URLs can share.
        digest = hashlib.sha256(location.encode()).hexdigest()[:8]
        return _download(location, f"{digest}-{PurePosixPath(urlparse(location).path).name}")
    if "_Weights." in location and "/" not in location:
        url = get_weight(location).url
        return _download(url, PurePosixPath(url).name)
    if location.removeprefix("timm/") in timm.list_pretrained():
        with torch.random.fork_rng(devices=[]):  # so that a run is the same by name and by path
            return timm.create_model(location.removeprefix("timm/"), pretrained=True).state_dict()
    raise LookupError("it is not a file, a URL or a known name")


def _download(url: str, file_name: str) -> dict[str, Any]:
    cached = Path(torch.hub.get_dir(), "checkpoints", file_name)
    if not cached.is_file():
        cached.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(cached))
    return read_weights(cached)
