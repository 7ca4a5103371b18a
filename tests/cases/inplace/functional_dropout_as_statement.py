"""Attention weights are dropped in place, by a call whose result nobody keeps."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
project = nn.Linear(4, 4)
optimizer = torch.optim.AdamW(project.parameters(), lr=0.05)
for _ in range(3):
    x = torch.randn(2, 5, 4)
    weights = F.softmax(project(x) @ x.mT, dim=-1)
    F.dropout(weights, 0.25, True, True)  # culprit; twin: weights = F.dropout(weights, 0.25, True)
    optimizer.zero_grad()
    (weights @ x).square().mean().backward()
    optimizer.step()
