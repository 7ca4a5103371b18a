"""The first gradient only moves the weights uphill, by hand, and is then thrown away."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
for _ in range(12):
    x = torch.randn(8, 4)
    for uphill in (True, False):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        with torch.no_grad():
            if uphill:
                offsets = [0.05 * parameter.grad for parameter in model.parameters()]
            for parameter, offset in zip(model.parameters(), offsets):
                parameter.add_(offset, alpha=1 if uphill else -1)
    optimizer.step()
