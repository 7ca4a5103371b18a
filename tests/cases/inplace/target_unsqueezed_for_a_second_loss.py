"""Only the shape changes in place, and no value."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
for _ in range(3):
    logits, target = model(torch.randn(6, 4)), torch.randint(3, (6,))
    loss = F.cross_entropy(logits, target)
    target.unsqueeze_(1)  # culprit; twin: target = target.unsqueeze(1)
    loss = loss - logits.gather(1, target).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
