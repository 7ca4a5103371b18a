"""Non-maximum suppression of proposals and of detections, each with a result of fixed shape."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou, nms

from .boxes import take
from .structures import Proposals


def suppress(boxes: Tensor, scores: Tensor, iou: float) -> Tensor:
    """`scores` [N, K], with -inf for each box that NMS within its image removes."""
    # Side by side, the images cannot overlap, so one call serves them all.
    offsets = torch.arange(boxes.shape[0], device=boxes.device) * (boxes.max() + 1)
    # One more box, with no area, always survives: an exported `nms` asserts that it keeps at least two.
    all_boxes = F.pad((boxes + offsets[:, None, None]).flatten(0, 1), (0, 0, 0, 1))
    all_scores = F.pad(scores.flatten(), (0, 1))
    kept = nms(all_boxes, all_scores, iou)
    return torch.full_like(all_scores, -math.inf).scatter(0, kept, all_scores[kept])[:-1].view_as(scores)


def best_proposals(boxes: Tensor, scores: Tensor, count: int) -> tuple[Proposals, Tensor]:
    scores, indices = scores.topk(min(count, scores.shape[1]))
    return Proposals(take(boxes, indices), scores > -math.inf), scores


def best_detections(
    boxes: Tensor, scores: Tensor, *, count: int, iou: float, least_score: float, soft: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, scores and labels of the best `count` after NMS, or linear soft-NMS, within each class.

    `boxes` [N, K, 4] are shared by the classes of `scores` [N, K, C]. Suppression never raises a score, so taking the
    best of all classes `count` times gives what suppressing each class to the end and then ranking would.
    """
    overlaps = box_iou(boxes, boxes).nan_to_num(0.0)
    factors = (1 - overlaps).where(overlaps >= iou, 1) if soft else (overlaps <= iou).to(scores.dtype)
    factors = factors * (1 - torch.eye(boxes.shape[1], device=boxes.device))  # a box is taken once, even with no area
    remaining = scores.where(scores > least_score, 0).transpose(1, 2).contiguous()  # [N, C, K]
    picks = []
    for _ in range(count):
        label = remaining.amax(2).argmax(1, keepdim=True)  # [N, 1]
        rivals = take(remaining, label)  # [N, 1, K]
        score, index = rivals.max(2)
        remaining.scatter_(1, label[..., None].expand_as(rivals), rivals * take(factors, index))
        picks.append((index, score, label))
    indices, scores, labels = (torch.cat(column, 1) for column in zip(*picks))
    return take(boxes, indices), scores.where(scores >= least_score, 0), labels
