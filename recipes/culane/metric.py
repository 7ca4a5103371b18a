"""CULane's official F1."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchmetrics import Metric

from .lanes import Lane
from .strokes import lane_ious

CATEGORIES = ("normal", "crowd", "hlight", "shadow", "noline", "arrow", "curve", "cross", "night")


def count_matches(predicted: Sequence[Lane], truth: Sequence[Lane]) -> tuple[int, int, int]:
    """One frame's true positives, false positives and false negatives. The threshold comes after the matching."""
    ious = lane_ious(truth, predicted)
    hits = int((ious[linear_sum_assignment(ious, maximize=True)] > 0.5).sum())
    return hits, len(predicted) - hits, len(truth) - hits


class LaneF1(Metric):
    """F1, precision and recall in percent; and for each category met, F1, or at crossroads the false positives."""

    full_state_update = False
    counts: Tensor

    def __init__(self) -> None:
        super().__init__()
        # A row for each category and a last one for frames that have none: TP, FP, FN, frames.
        self.add_state("counts", torch.zeros(len(CATEGORIES) + 1, 4, dtype=torch.int64), dist_reduce_fx="sum")

    def update(
        self,
        predicted: Sequence[Sequence[Lane]],
        truth: Sequence[Sequence[Lane]],
        categories: Sequence[str | None] | None = None,
    ) -> None:
        """Each argument has one item for each frame."""
        counts = np.zeros(self.counts.shape, np.int64)
        for ours, true, category in zip(predicted, truth, categories or [None] * len(truth), strict=True):
            counts[-1 if category is None else CATEGORIES.index(category)] += (*count_matches(ours, true), 1)
        self.counts += torch.from_numpy(counts).to(self.device)

    def compute(self) -> dict[str, Tensor]:
        def percent(part: Tensor, rest: Tensor) -> Tensor:
            return 100 * part / (part + rest).clamp(min=1)

        counts = self.counts.cpu().double()
        tp, fp, fn, _ = counts.sum(0)
        figures = {"f1": percent(2 * tp, fp + fn), "precision": percent(tp, fp), "recall": percent(tp, fn)}
        for name, (tp, fp, fn, frames) in zip(CATEGORIES, counts):
            if frames:
                figures |= {"fp_cross": fp} if name == "cross" else {f"f1_{name}": percent(2 * tp, fp + fn)}
        return figures
