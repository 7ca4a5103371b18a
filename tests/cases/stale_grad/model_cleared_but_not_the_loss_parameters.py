"""`model.zero_grad()` misses the class centres, which the optimizer also steps."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model, centres = nn.Linear(4, 3), nn.Parameter(torch.randn(2, 3))
optimizer = torch.optim.SGD([{"params": model.parameters()}, {"params": [centres], "lr": 0.5}], lr=0.1)
for _ in range(3):
    model.zero_grad()  # culprit; twin: optimizer.zero_grad()
    F.mse_loss(model(torch.randn(8, 4)), centres[torch.randint(2, (8,))]).backward()  # culprit
    optimizer.step()  # culprit
