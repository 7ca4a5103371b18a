"""The region proposal network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .boxes import IGNORED, clip, decode, draw, encode, match, take, widened
from .layers import initialised, normal
from .pyramid import STRIDES
from .structures import Proposals, Truths
from .suppression import best_proposals, suppress

ASPECTS = (0.5, 1.0, 2.0)  # height over width
ANCHOR_SIDE = 8  # in strides
PROPOSAL_IOU = 0.7
SAMPLES = 256


def anchors(level: Tensor, stride: int) -> Tensor:
    """[H * W * 3, 4], centred on the cells' corners and not rounded."""
    halves = torch.tensor([[aspect**-0.5, aspect**0.5] for aspect in ASPECTS]) * (ANCHOR_SIDE * stride / 2)
    halves = halves.to(level.device, non_blocking=True)
    rows, columns = (torch.arange(side, device=level.device) * stride for side in level.shape[2:])
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)[:, :, None]  # [H, W, 1, 2]
    return torch.cat([centres - halves, centres + halves], -1).flatten(0, 2)


class Guesses(NamedTuple):
    """One tensor for each pyramid level."""

    anchors: list[Tensor]  # [N, K, 4]
    logits: list[Tensor]  # [N, K]
    deltas: list[Tensor]  # [N, K, 4]

    @torch.no_grad()
    def proposals(self, sizes: Tensor, count: int) -> tuple[Proposals, Tensor]:
        """The best `count` after NMS within each level, and their objectness logits."""
        boxes, scores = [], []
        for level_anchors, logits, deltas in zip(*self):
            best = logits.topk(min(count, logits.shape[1]))
            boxes.append(clip(decode(take(level_anchors, best.indices), take(deltas, best.indices)), sizes))
            scores.append(suppress(boxes[-1], best.values, PROPOSAL_IOU))
        return best_proposals(torch.cat(boxes, 1), torch.cat(scores, 1), count)

    def matches(self, sizes: Tensor, truths: Truths) -> Tensor:
        boxes = torch.cat(self.anchors, 1)
        inside = (boxes[..., :2] >= 0).all(-1) & (boxes[..., 2:] < sizes[:, None]).all(-1)
        return match(boxes, inside, truths, positive=0.7, negative=0.3)

    def losses(self, matches: Tensor, truths: Truths) -> dict[str, Tensor]:
        drawn = draw(matches, SAMPLES, SAMPLES // 2)
        boxes, logits, deltas = (take(torch.cat(levels, 1), drawn.indices) for levels in self)
        counted, positive = drawn.matches != IGNORED, drawn.matches >= 0
        targets = encode(boxes, take(truths.boxes, drawn.matches.clamp(min=0)).where(positive[..., None], boxes))
        objectness = F.binary_cross_entropy_with_logits(logits, positive.to(logits.dtype), reduction="none")
        regression = F.smooth_l1_loss(deltas, targets, beta=1 / 9, reduction="none").sum(-1)
        count = counted.sum().clamp(min=1)
        return {"rpn_class": (objectness * counted).sum() / count, "rpn_box": (regression * positive).sum() / count}


class ProposalHead(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.rpn_conv = initialised(nn.Conv2d(width, width, 3, padding=1), normal(0.01))
        self.rpn_cls = initialised(nn.Conv2d(width, len(ASPECTS), 1), normal(0.01))
        self.rpn_reg = initialised(nn.Conv2d(width, 4 * len(ASPECTS), 1), normal(0.01))

    def forward(self, levels: Sequence[Tensor]) -> Guesses:
        guesses = Guesses([], [], [])
        for level, stride in zip(levels, STRIDES):
            hidden = self.rpn_conv(level).relu_()
            deltas = widened(self.rpn_reg(hidden)).permute(0, 2, 3, 1).flatten(1).unflatten(1, (-1, 4))
            guesses.anchors.append(anchors(level, stride).to(deltas.dtype).expand_as(deltas))
            guesses.logits.append(widened(self.rpn_cls(hidden)).permute(0, 2, 3, 1).flatten(1))
            guesses.deltas.append(deltas)
        return guesses
