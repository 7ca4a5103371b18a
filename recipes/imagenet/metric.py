"""ImageNet's three figures."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric


class TopK(Metric):
    """Top-1 and top-5 in percent, and cross-entropy, each averaged over images."""

    full_state_update = False
    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("sums", torch.zeros(4, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, logits: Tensor, labels: Tensor) -> None:
        hits = logits.topk(min(5, logits.shape[1])).indices == labels[:, None]  # [N, 5]
        losses = F.cross_entropy(logits.float(), labels, reduction="none")
        self.sums += torch.stack([hits[:, 0], hits.any(1), losses, torch.ones_like(losses)]).double().sum(1)

    def compute(self) -> dict[str, Tensor]:
        top1, top5, loss = self.sums[:3] / self.sums[3]
        return {"top1": 100 * top1, "top5": 100 * top5, "loss": loss}
