"""The scale grows after the first optimizer's step, while the second one's gradients carry the old one."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
optimizers = [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in model]
scaler = torch.amp.GradScaler("cpu", growth_interval=1)
for _ in range(3):
    model.zero_grad()
    scaler.scale(model(torch.randn(8, 4)).square().mean()).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
        scaler.update()  # culprit; twin: pass
    # twin: scaler.update()
