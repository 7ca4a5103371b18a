"""Loading FaRL's files, which name the ViT's weights as OpenAI's CLIP does."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from safetrain import InputError
from safetrain.weights import load_by_key

from .network import Backbone, FaceParser

RELEASE = "https://github.com/FacePerceiver/FaRL/releases/download/pretrained_weights"
BACKBONES = {f"farl_ep{epochs}": f"{RELEASE}/FaRL-Base-Patch16-LAIONFace20M-ep{epochs}.pth" for epochs in (16, 64)}

# timm can do this renaming, but it also resamples whatever does not fit, and not as FaRL does.
CLIP_TO_TIMM = {
    "conv1.": "patch_embed.proj.",
    "ln_pre.": "norm_pre.",
    "ln_post.": "norm.",
    "transformer.resblocks.": "blocks.",
    ".ln_": ".norm",
    ".in_proj_": ".qkv.",
    ".out_proj.": ".proj.",
    ".c_fc.": ".fc1.",
    ".c_proj.": ".fc2.",
}


def _under(prefix: str, state: Mapping[str, Any]) -> dict[str, Tensor]:
    keys = {key.removeprefix("module."): value for key, value in state.items()}
    return {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}


def _for_timm(key: str, value: Tensor) -> tuple[str, Tensor]:
    match key:
        case "class_embedding":
            return "cls_token", value[None, None]
        case "positional_embedding":
            return "pos_embed", value[None]
        case "proj":
            return "head.weight", value.T
    for clip, timm in CLIP_TO_TIMM.items():
        key = key.replace(clip, timm)
    return key, value


def _resize_positions(table: Tensor, grid: int) -> Tensor:
    """[1, 1 + side * side, C] to [1, 1 + grid * grid, C]: bicubic, without antialiasing, keeping the class token's."""
    side = math.isqrt(table.shape[1] - 1)
    if side * side != table.shape[1] - 1:
        raise InputError(f"the weights have {table.shape[1]} positions, which is not a class token and a square grid")
    patches = table[:, 1:].float().mT.unflatten(2, (side, side))
    patches = F.interpolate(patches, (grid, grid), mode="bicubic", align_corners=False)
    return torch.cat([table[:, :1].float(), patches.flatten(2).mT], dim=1)


def load_backbone(backbone: Backbone, state: Mapping[str, Any]) -> None:
    """Load the image tower of a whole CLIP or FaRL model, or a CLIP ViT with timm's keys."""
    renamed = dict(_for_timm(*item) for item in _under("visual.", state).items()) or state
    wanted = {key: renamed[key] for key in backbone.visual.state_dict() if key in renamed}
    if "pos_embed" in wanted:
        wanted["pos_embed"] = _resize_positions(wanted["pos_embed"], backbone.grid)
    load_by_key(backbone.visual, wanted)


def load_trained(network: FaceParser, checkpoint: Mapping[str, Any]) -> None:
    """Load FaRL's training checkpoint, or one network's state from it. The published scores are `main_ema`'s."""
    networks = checkpoint.get("networks", {})
    state = _under("", networks.get("main_ema") or networks.get("main") or checkpoint)
    renamed = {}
    for key, value in state.items():
        if key.startswith("backbone.visual."):
            key, value = _for_timm(key.removeprefix("backbone.visual."), value)
            key = f"backbone.visual.{key}"
        renamed[key.replace("head.head.", "head.")] = value
    load_by_key(network, renamed)
