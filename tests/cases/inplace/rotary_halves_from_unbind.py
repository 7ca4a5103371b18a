"""Queries and keys come from `unbind`, and the queries are shifted in place."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
qk = nn.Linear(4, 8)
optimizer = torch.optim.SGD(qk.parameters(), lr=0.1)
position = torch.randn(5, 4)
for _ in range(3):
    q, k = qk(torch.randn(5, 4)).view(5, 2, 4).unbind(1)
    q += position  # culprit; twin: q = q + position
    optimizer.zero_grad()
    F.cross_entropy(q @ k.t(), torch.arange(5)).backward()
    optimizer.step()
