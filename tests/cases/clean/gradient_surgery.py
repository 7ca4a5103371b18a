"""Two backward passes are cleared before any step, and their projection is assigned by hand."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(3):
    gradients = []
    for loss in model(torch.randn(8, 4)).square().mean(0):
        optimizer.zero_grad()
        loss.backward(retain_graph=True)
        gradients.append([parameter.grad.clone() for parameter in model.parameters()])
    for parameter, first, second in zip(model.parameters(), *gradients):
        parameter.grad.data = torch.where(first * second < 0, 0, first + second)
    optimizer.step()
