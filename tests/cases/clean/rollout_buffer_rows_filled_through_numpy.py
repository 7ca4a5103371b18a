"""Later rows of one array are filled while earlier rows wait for backward."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
model, rollout = nn.Linear(3, 1), np.zeros((4, 3), dtype=np.float32)
optimizer, generator = torch.optim.SGD(model.parameters(), lr=0.1), np.random.default_rng(0)
for _ in range(3):
    values = []
    for row in rollout:
        row[:] = generator.normal(size=3)
        values.append(model(torch.from_numpy(row)))
    optimizer.zero_grad()
    torch.cat(values).square().mean().backward()
    optimizer.step()
