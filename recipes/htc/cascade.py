"""The three interleaved box and mask stages (Chen et al., 2019)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from .boxes import IGNORED, Drawn, clip, decode, draw, encode, match, take
from .heads import BoxHead, MaskHead
from .pooling import BOX_GRID, MASK_GRID, Pooler, align, as_rois
from .semantic import SemanticHead
from .structures import Proposals, Truths


class Stage(NamedTuple):
    iou: float  # from which a proposal is positive
    stds: tuple[float, float]
    weight: float


STAGES = (Stage(0.5, (0.1, 0.2), 1.0), Stage(0.6, (0.05, 0.1), 0.5), Stage(0.7, (0.033, 0.067), 0.25))
GIOU_WEIGHT = 10


def _rows(chosen: Tensor) -> Tensor:
    return chosen.flatten().nonzero()[:, 0]


class Cascade(nn.Module):
    def __init__(
        self,
        *,
        box_heads: Sequence[BoxHead],
        mask_heads: Sequence[MaskHead],
        semantic_head: SemanticHead | None,
        samples: int,
        giou: bool,
    ) -> None:
        super().__init__()
        self.bbox_head: Any = nn.ModuleList(box_heads)
        self.mask_head: Any = nn.ModuleList(mask_heads)
        self.semantic_head, self.samples, self.giou = semantic_head, samples, giou

    def pooler(self, levels: Sequence[Tensor], stuff: Tensor | None = None) -> tuple[Pooler, dict[str, Tensor]]:
        embedding, losses = (None, {}) if self.semantic_head is None else self.semantic_head(levels, stuff)
        return Pooler(levels, embedding), losses

    def forward(
        self, levels: Sequence[Tensor], proposals: Proposals, sizes: Tensor, truths: Truths
    ) -> dict[str, Tensor]:
        """The weighted losses. With no positive sample they are zeros that still reach every parameter."""
        pool, losses = self.pooler(levels, truths.stuff)
        bitmaps = truths.masks[:, None].to(proposals.boxes.dtype)
        for number, stage in enumerate(STAGES):
            terms, proposals = self._train_boxes(number, pool, proposals, sizes, truths)
            terms["mask"] = self._train_masks(number, pool, proposals, truths, bitmaps)
            losses |= {f"stage{number}_{name}": stage.weight * term for name, term in terms.items()}
        return losses

    def _sample(self, proposals: Proposals, truths: Truths, iou: float, count: int) -> tuple[Tensor, Drawn]:
        """Boxes drawn from the truths followed by the proposals, with at most `samples` // 4 positives."""
        themselves = torch.arange(truths.valid.shape[1], device=truths.valid.device).where(truths.valid, IGNORED)
        matches = torch.cat([themselves, match(*proposals, truths, positive=iou, negative=iou)], 1)
        drawn = draw(matches, count, self.samples // 4)
        return take(torch.cat([truths.boxes, proposals.boxes], 1), drawn.indices), drawn

    def _train_boxes(
        self, number: int, pool: Pooler, proposals: Proposals, sizes: Tensor, truths: Truths
    ) -> tuple[dict[str, Tensor], Proposals]:
        """A stage's class and box losses, and its samples as it refines them, less the truths."""
        stage = STAGES[number]
        boxes, drawn = self._sample(proposals, truths, stage.iou, self.samples)
        filled, matched = drawn.matches != IGNORED, drawn.matches.clamp(min=0)
        rows = _rows(filled)
        positive = drawn.matches.flatten()[rows] >= 0
        positives = _rows(positive)
        rois = as_rois(boxes)[rows]
        logits, deltas = self.bbox_head[number](pool(rois, BOX_GRID))

        labels = take(truths.labels, matched).flatten()[rows].where(positive, logits.shape[1] - 1)
        targets = take(truths.boxes, matched).flatten(0, 1)[rows[positives]]
        refined = decode(rois[:, 1:], deltas, stage.stds)
        if self.giou:
            box_loss = GIOU_WEIGHT * generalized_box_iou_loss(refined[positives], targets, "sum")
        else:
            box_loss = F.smooth_l1_loss(
                deltas[positives], encode(rois[positives, 1:], targets, stage.stds), reduction="sum"
            )
        count = max(len(rows), 1)
        losses = {"class": F.cross_entropy(logits, labels, reduction="sum") / count, "box": box_loss / count}

        boxes = boxes.flatten(0, 1).index_copy(0, rows, refined.detach()).view_as(boxes)
        return losses, Proposals(clip(boxes, sizes), filled & (drawn.indices >= truths.valid.shape[1]))

    def _train_masks(self, number: int, pool: Pooler, proposals: Proposals, truths: Truths, bitmaps: Tensor) -> Tensor:
        boxes, drawn = self._sample(proposals, truths, STAGES[number].iou, self.samples // 4)
        rows, matched = _rows(drawn.matches >= 0), drawn.matches.clamp(min=0)
        rois = as_rois(boxes)[rows]
        features = self._mask_features(pool, rois, number + 1)[-1]
        logits = self.mask_head[number].logits(features, take(truths.labels, matched).flatten()[rows])

        bitmap_of = truths.valid.flatten().cumsum(0).view_as(truths.valid) - 1
        on_bitmaps = torch.cat([take(bitmap_of, matched).flatten()[rows, None], rois[:, 1:]], 1)
        targets = align(bitmaps, on_bitmaps, logits.shape[-1])[:, 0] >= 0.5
        total = F.binary_cross_entropy_with_logits(logits, targets.to(logits.dtype), reduction="sum")
        return total / max(logits.numel(), 1)

    def _mask_features(self, pool: Pooler, rois: Tensor, stages: int) -> list[Tensor]:
        pooled = pool(rois, MASK_GRID)
        features: list[Tensor] = []
        for head in self.mask_head[:stages]:
            features.append(head(pooled, features[-1] if features else None))
        return features

    def predict_boxes(self, pool: Pooler, boxes: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [N, K, 4] refined three times, and their scores [N, K, classes] from the stages' mean logits."""
        all_logits = []
        for stage, head in zip(STAGES, self.bbox_head):
            logits, deltas = head(pool(as_rois(boxes), BOX_GRID))
            boxes = clip(decode(boxes, deltas.view_as(boxes), stage.stds), sizes)
            all_logits.append(logits)
        return boxes, torch.stack(all_logits).mean(0).softmax(1)[:, :-1].unflatten(0, boxes.shape[:2])

    def predict_masks(self, pool: Pooler, boxes: Tensor, labels: Tensor) -> Tensor:
        """[N, D, 28, 28]: the stages' mean probabilities."""
        features = self._mask_features(pool, as_rois(boxes), len(STAGES))
        masks = [head.logits(own, labels.flatten()).sigmoid() for head, own in zip(self.mask_head, features)]
        return torch.stack(masks).mean(0).unflatten(0, labels.shape)
