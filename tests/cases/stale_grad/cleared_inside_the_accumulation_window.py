"""Only the last micro-batch of each window counts."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(6):
    optimizer.zero_grad()  # culprit; twin: pass
    (model(torch.randn(4, 4)).square().mean() / 3).backward()
    if index % 3 == 2:
        optimizer.step()
        # twin: optimizer.zero_grad()
