"""The optimizer that was added for a learnt temperature steps on scaled gradients."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, temperature = nn.Linear(4, 3), nn.Parameter(torch.ones(()))
optimizer, extra = torch.optim.SGD(model.parameters(), lr=0.1), torch.optim.SGD([temperature], lr=0.01)
scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
for _ in range(3):
    scaler.scale(F.cross_entropy(model(torch.randn(8, 4)) * temperature, torch.randint(3, (8,)))).backward()
    scaler.step(optimizer)
    extra.step()  # culprit; twin: scaler.step(extra)
    scaler.update()
    optimizer.zero_grad()
    extra.zero_grad()
