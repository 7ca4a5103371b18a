"""A residual is added in place to the input that a reentrant checkpoint will recompute from."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
stem, block = nn.Linear(3, 4), nn.Sequential(nn.Linear(4, 4), nn.GELU())
optimizer = torch.optim.SGD([*stem.parameters(), *block.parameters()], lr=0.2)
for _ in range(3):
    x = stem(torch.randn(6, 3))
    x += checkpoint(block, x, use_reentrant=True)  # culprit; twin: x = x + block(x)
    optimizer.zero_grad()
    x.square().mean().backward()
    optimizer.step()
