"""Old-style code loads the second batch by assigning to the input's `.data`."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for _ in range(3):
    batch = torch.randn(8, 4) + 1
    loss = F.softplus(-model(batch)).mean()
    batch.data = torch.randn(8, 4)  # culprit; twin: batch = torch.randn(8, 4)
    loss = loss + F.softplus(model(batch)).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
