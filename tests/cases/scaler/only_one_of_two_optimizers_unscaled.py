"""One clip covers the parameters of two optimizers, and only the first was unscaled."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizers, scaler = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model], torch.amp.GradScaler("cpu")
for _ in range(3):
    model.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    scaler.unscale_(optimizers[0])
    # twin: scaler.unscale_(optimizers[1])
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # culprit
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
