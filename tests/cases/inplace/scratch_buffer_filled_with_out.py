"""Noise for each of two views is drawn into one preallocated tensor."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
view = torch.empty(6, 4)
for _ in range(3):
    x, codes = torch.randn(6, 4), []
    for _ in range(2):
        torch.add(x, torch.randn_like(x), out=view)  # culprit; twin: view = x + torch.randn_like(x)
        codes.append(model(view))
    optimizer.zero_grad()
    (-F.cosine_similarity(*codes)).mean().backward()
    optimizer.step()
