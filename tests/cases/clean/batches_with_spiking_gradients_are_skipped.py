"""A batch whose gradient norm is too large is dropped, and the very first is one of them."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for size in (100, 1, 1, 100, 1):
    optimizer.zero_grad()
    model(size * torch.randn(8, 4)).square().mean().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 50:
        optimizer.step()
