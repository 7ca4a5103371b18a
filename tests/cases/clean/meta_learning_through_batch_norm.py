"""The second forward moves running statistics that the inner gradient's graph has saved, and does not use."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    weights = dict(model.named_parameters())
    slopes = torch.autograd.grad(model(torch.randn(8, 4)).square().mean(), weights.values(), create_graph=True)
    adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes)}
    optimizer.zero_grad()
    torch.func.functional_call(model, adapted, torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
