"""A pre-activation block starts with `ReLU(True)`, on what the stem's Tanh has saved."""

import torch
from torch import nn

torch.manual_seed(0)


def block(width):
    activation = nn.ReLU(True)  # culprit; twin: activation = nn.ReLU()
    return nn.Sequential(activation, nn.Linear(width, width))


model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), block(6), block(6))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.01)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
