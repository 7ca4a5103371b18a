"""A second loss is added without the scale, and is then divided by it."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
for _ in range(3):
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    model.weight.abs().sum().backward()  # culprit; twin: scaler.scale(model.weight.abs().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
