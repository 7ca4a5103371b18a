"""Forward, step, clear, backward: each step comes between a forward and its backward."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
for _ in range(3):
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.step()  # culprit; twin: pass
    optimizer.zero_grad()
    loss.backward()
    # twin: optimizer.step()
