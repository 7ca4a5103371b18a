"""The clamp from the DQN tutorial, kept when mixed precision was added."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
for _ in range(3):
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    # twin: scaler.unscale_(optimizer)
    for parameter in model.parameters():
        parameter.grad.clamp_(-1, 1)  # culprit
    scaler.step(optimizer)
    scaler.update()
