"""The overwritten tensor is read by `autograd.grad`, and again by the double backward."""

import torch
from torch import nn

torch.manual_seed(0)
first, second = nn.Linear(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
for _ in range(3):
    x = torch.randn(6, 3, requires_grad=True)
    gate = first(x).tanh()
    gate *= 1.7 - 0.2  # culprit; twin: gate = gate * (1.7 - 0.2)
    (slope,) = torch.autograd.grad(second(gate).sum(), x, create_graph=True)
    optimizer.zero_grad()
    (slope.norm(dim=1) - 1).square().mean().backward()
    optimizer.step()
