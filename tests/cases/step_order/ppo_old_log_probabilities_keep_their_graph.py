"""The old policy's log-probabilities are not detached, and serve several epochs."""

import torch
from torch import nn

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2), nn.LogSoftmax(-1))
optimizer = torch.optim.SGD(policy.parameters(), lr=0.3)
states, advantages = torch.randn(8, 3), torch.randn(8)
old = policy(states)[:, 0]  # twin: old = policy(states)[:, 0].detach()
for _ in range(3):
    ratio = (policy(states)[:, 0] - old).exp()
    optimizer.zero_grad()
    (-ratio.clamp(0.8, 1.2) * advantages).mean().backward(retain_graph=True)
    optimizer.step()  # culprit
