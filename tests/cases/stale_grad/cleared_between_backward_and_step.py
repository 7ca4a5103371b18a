"""Nothing is ever learnt."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.zero_grad()  # culprit; twin: pass
    optimizer.step()
    # twin: optimizer.zero_grad()
