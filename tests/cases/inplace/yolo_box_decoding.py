"""Sigmoid outputs are decoded into boxes slice by slice."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
head = nn.Conv2d(3, 5, 1)
optimizer = torch.optim.SGD(head.parameters(), lr=0.1, momentum=0.9)
grid, anchor = torch.rand(4, 4, 2), torch.tensor([1.5, 0.5])
for _ in range(3):
    y = head(torch.randn(2, 3, 4, 4)).permute(0, 2, 3, 1).sigmoid()
    # twin: y = y.clone()
    y[..., 0:2] = y[..., 0:2] * 2 - 0.5 + grid  # culprit
    y[..., 2:4] = (y[..., 2:4] * 2) ** 2 * anchor
    optimizer.zero_grad()
    F.smooth_l1_loss(y, torch.rand_like(y)).backward()
    optimizer.step()
