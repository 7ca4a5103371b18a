"""Hybrid Task Cascade (Chen et al., arXiv 1901.07518)."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from safetrain import InputError

from .cascade import STAGES, Cascade
from .composite import DualSwin
from .heads import BoxHead, MaskHead
from .pyramid import Pyramid
from .resnet import ResNet
from .rpn import PROPOSAL_IOU, ProposalHead
from .semantic import SemanticHead
from .structures import Detections, Proposals, Truths, View
from .suppression import best_detections, best_proposals, suppress

ASSISTANT_WEIGHT = 0.5


class HybridTaskCascade(nn.Module):
    """The defaults are the published ones. `head_depth` counts the 3x3 convolutions of a head that has them."""

    def __init__(
        self,
        *,
        backbone: ResNet | DualSwin,
        num_classes: int = 80,
        width: int = 256,
        hidden_width: int = 1024,
        head_depth: int = 4,
        box_head: Literal["2fc", "4conv_giou"] = "2fc",
        semantic: bool = True,
        inplace_sum: bool = False,
        train_proposals: int = 2000,
        test_proposals: int = 1000,
        roi_samples: int = 512,
        detections: int = 100,
        least_score: float = 0.001,
        nms_iou: float = 0.5,
        soft_nms: bool = False,
    ) -> None:
        super().__init__()
        if inplace_sum and not semantic:
            raise InputError(
                "the reported fault is in the semantic head, so as_reported=true needs model.semantic=true"
            )
        if min(train_proposals, test_proposals, detections) < 1 or roi_samples < 4:
            raise InputError(
                "model.train_proposals, model.test_proposals and model.detections must be at least 1, "
                "and model.roi_samples at least 4"
            )
        self.num_classes, self.train_proposals, self.test_proposals = num_classes, train_proposals, test_proposals
        self.select = partial(best_detections, count=detections, iou=nms_iou, least_score=least_score, soft=soft_nms)
        self.backbone = backbone
        self.neck = Pyramid(backbone.widths, width)
        self.rpn_head = ProposalHead(width)
        convs, linears = (0, 2) if box_head == "2fc" else (head_depth, 1)
        self.roi_head = Cascade(
            box_heads=[BoxHead(width, hidden_width, num_classes, convs=convs, linears=linears) for _ in STAGES],
            mask_heads=[MaskHead(width, head_depth, num_classes, first=stage is STAGES[0]) for stage in STAGES],
            semantic_head=SemanticHead(width, head_depth, inplace_sum=inplace_sum) if semantic else None,
            samples=roi_samples,
            giou=box_head == "4conv_giou",
        )

    def forward(self, view: View, truths: Truths) -> dict[str, Tensor]:
        """The weighted training losses. An assistant backbone's maps pass the same heads, with the lead's proposals."""
        pyramids = [self.neck(maps) for maps in self.backbone(view.normalised())]
        guesses = [self.rpn_head(levels) for levels in pyramids]
        proposals, _ = guesses[0].proposals(view.sizes, self.train_proposals)
        matches = guesses[0].matches(view.sizes, truths)
        losses: dict[str, Tensor] = {}
        for levels, own, prefix, weight in zip(pyramids, guesses, ("", "assistant_"), (1.0, ASSISTANT_WEIGHT)):
            terms = own.losses(matches, truths) | self.roi_head(levels, proposals, view.sizes, truths)
            losses |= {prefix + name: weight * term for name, term in terms.items()}
        return losses

    def detect(self, views: Sequence[View]) -> Detections:
        """Several views of the same images share their proposals, and average their boxes, scores and masks."""
        pools, offers = [], []
        for view in views:
            levels = self.neck(self.backbone(view.normalised())[0])
            proposals, objectness = self.rpn_head(levels).proposals(view.sizes, self.test_proposals)
            pools.append(self.roi_head.pooler(levels)[0])
            offers.append((view.to_original(proposals.boxes), objectness))
        proposals = self._merge(offers)

        all_boxes, all_scores = [], []
        for view, pool in zip(views, pools):
            boxes, scores = self.roi_head.predict_boxes(pool, view.from_original(proposals.boxes), view.sizes)
            all_boxes.append(view.to_original(boxes))
            all_scores.append(scores * proposals.valid[..., None])
        boxes, scores, labels = self.select(torch.stack(all_boxes).mean(0), torch.stack(all_scores).mean(0))

        all_masks = []
        for view, pool in zip(views, pools):
            masks = self.roi_head.predict_masks(pool, view.from_original(boxes), labels)
            all_masks.append(masks.flip(-1) if view.flipped else masks)
        return Detections(boxes, scores, labels, torch.stack(all_masks).mean(0))

    def _merge(self, offers: list[tuple[Tensor, Tensor]]) -> Proposals:
        boxes, objectness = (torch.cat(column, 1) for column in zip(*offers))
        if len(offers) > 1:
            objectness = suppress(boxes, objectness, PROPOSAL_IOU)
        return best_proposals(boxes, objectness, self.test_proposals)[0]


class Exported(nn.Module):
    """`detect` on one view, from plain tensors to plain tensors."""

    def __init__(self, network: HybridTaskCascade) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor, sizes: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.network.detect([View(pixels, sizes, torch.ones_like(sizes))]))
