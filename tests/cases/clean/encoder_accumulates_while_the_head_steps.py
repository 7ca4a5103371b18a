"""One loss feeds two optimizers on purpose: the head steps on every batch, the encoder on every second."""

import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
slow, fast = torch.optim.SGD(encoder.parameters(), lr=0.05), torch.optim.SGD(head.parameters(), lr=0.1)
for index, pair in enumerate(torch.randn(4, 2, 8, 4)):
    head(encoder(pair[0])).square().mean().backward()
    head(encoder(pair[1])).abs().mean().backward()
    fast.step()
    fast.zero_grad()
    if index % 2:
        slow.step()
        slow.zero_grad()
