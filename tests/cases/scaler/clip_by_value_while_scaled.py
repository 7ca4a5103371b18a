"""The limit is compared with gradients that are still multiplied by the scale."""

import torch
from torch import nn
from torch.nn.utils import clip_grad_value_

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1, fused=True), torch.amp.GradScaler("cpu")
for _ in range(3):
    optimizer.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    # twin: scaler.unscale_(optimizer)
    clip_grad_value_(model.parameters(), 0.5)  # culprit
    scaler.step(optimizer)
    scaler.update()
