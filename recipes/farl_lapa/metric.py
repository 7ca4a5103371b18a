"""LaPa's score."""

import torch
from torch import Tensor
from torchmetrics import Metric

from .files import CLASSES


class FaceF1(Metric):
    """F1 of each class over all pixels of all photos, in percent, and `f1`: the mean without the background.

    A class that is in neither the truth nor the predictions has no F1, and stays out of the mean.
    """

    full_state_update = False
    confusion: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("confusion", torch.zeros(len(CLASSES), len(CLASSES), dtype=torch.int64), dist_reduce_fx="sum")

    def update(self, predicted: Tensor, truth: Tensor) -> None:
        pairs = (truth * len(CLASSES) + predicted).flatten()  # at most 120, so uint8 will do
        self.confusion += pairs.bincount(minlength=self.confusion.numel()).view_as(self.confusion)

    def compute(self) -> dict[str, Tensor]:
        confusion = self.confusion.cpu().double()
        scores = (200 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1)))[1:]
        return {"f1": scores.nanmean(), **{f"f1_{name}": score for name, score in zip(CLASSES[1:], scores)}}
