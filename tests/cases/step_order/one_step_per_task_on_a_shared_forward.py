"""Each task's loss is stepped in turn, though all come from one forward of the trunk."""

import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6)), nn.ModuleList(nn.Linear(6, 1) for _ in "ab")
optimizer = torch.optim.Adam([*trunk.parameters(), *heads.parameters()], lr=0.05)
for _ in range(3):
    x = torch.randn(8, 4)
    features = trunk(x)
    for head in heads:
        # twin: features = trunk(x)
        optimizer.zero_grad()
        head(features).square().mean().backward(retain_graph=True)
        optimizer.step()  # culprit
