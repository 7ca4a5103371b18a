"""Coding boxes as deltas, matching them to truths, and drawing training samples."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_iou

from .structures import Truths

LARGEST_LOG_RATIO = math.log(1000 / 16)
NEGATIVE, IGNORED = -1, -2


def widened(tensor: Tensor) -> Tensor:
    """At least fp32: half precision cannot hold a coordinate or a sum of losses."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def take(values: Tensor, indices: Tensor) -> Tensor:
    """Each image's own rows: [N, K, ...] at [N, S] gives [N, S, ...]."""
    trailing = values.shape[2:]
    return values.gather(1, indices[(..., *[None] * len(trailing))].expand(-1, -1, *trailing))


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]


def encode(boxes: Tensor, targets: Tensor, stds: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    """The deltas that turn `boxes` into `targets`. `stds` are for the centre and for the logarithm of the size."""
    (centres, sizes), (new_centres, new_sizes) = _centres_and_sizes(boxes), _centres_and_sizes(targets)
    return torch.cat([(new_centres - centres) / sizes / stds[0], (new_sizes / sizes).log() / stds[1]], -1)


def decode(boxes: Tensor, deltas: Tensor, stds: tuple[float, float] = (1.0, 1.0)) -> Tensor:
    centres, sizes = _centres_and_sizes(boxes)
    centres = centres + deltas[..., :2] * stds[0] * sizes
    halves = sizes / 2 * (deltas[..., 2:] * stds[1]).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp()
    return torch.cat([centres - halves, centres + halves], -1)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """[N, K, 4] into images of `sizes` [N, 2]. A NaN from an fp16 overflow must not reach RoIAlign as an address."""
    return boxes.nan_to_num(0.0).clamp(min=0).minimum(sizes.repeat(1, 2)[:, None])


def match(boxes: Tensor, valid: Tensor, truths: Truths, *, positive: float, negative: float) -> Tensor:
    """[N, K]: each box's truth, `NEGATIVE` or `IGNORED`.

    A truth also claims all of its best boxes if they reach `negative`, and a later truth overrules an earlier one.
    """
    overlaps = box_iou(truths.boxes, boxes).where(truths.valid[:, :, None] & valid[:, None], -1)  # [N, G, K]
    best, nearest = overlaps.max(1)
    matches = nearest.where(best >= positive, torch.where(best < negative, NEGATIVE, IGNORED))
    claims = (overlaps == overlaps.amax(2, keepdim=True)) & (overlaps >= negative)
    ordinals = torch.arange(1, claims.shape[1] + 1, dtype=torch.int32, device=claims.device)
    last_claim = (claims * ordinals[:, None]).amax(1) - 1
    return matches.where(last_claim < 0, last_claim).where(valid, IGNORED)


class Drawn(NamedTuple):
    indices: Tensor  # [N, S]
    matches: Tensor  # [N, S]; `IGNORED` in the slots that an image cannot fill


def draw(matches: Tensor, count: int, most_positive: int) -> Drawn:
    """A uniform sample from each image: positives first, then negatives up to `count`. No shape depends on data."""
    keys = torch.rand(matches.shape, device=matches.device)
    lucky = keys.where(matches >= 0, -1).topk(min(most_positive, keys.shape[1]))
    priorities = keys.where(matches == NEGATIVE, -1).scatter_reduce(
        1, lucky.indices, 3.0 * (lucky.values >= 0) - 1, "amax"
    )
    chosen = priorities.topk(min(count, keys.shape[1]))
    return Drawn(chosen.indices, take(matches, chosen.indices).where(chosen.values >= 0, IGNORED))
