"""The trunk is frozen after two steps, and pruning masks are applied to weights and gradients."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.RReLU(inplace=True), nn.Linear(6, 1))
optimizer, mask = torch.optim.AdamW(model.parameters(), lr=0.05), torch.rand(1, 6) > 0.3
for step in range(4):
    model[0].requires_grad_(step < 2)
    optimizer.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    model[2].weight.grad.mul_(mask)
    optimizer.step()
    model[2].weight.data.mul_(mask)
