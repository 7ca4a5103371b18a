"""An activation is quantised by assigning to its `.data`, after a product has saved it."""

import torch
from torch import nn

torch.manual_seed(0)
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.2)


def loss_of(x):
    hidden = first(x)
    penalty = hidden.pow(4).mean()
    hidden.data = hidden.data.round()  # culprit; twin: hidden = hidden + (hidden.round() - hidden).detach()
    return second(hidden).square().mean() + penalty


for _ in range(3):
    optimizer.zero_grad()
    loss_of(torch.randn(8, 4)).backward()
    optimizer.step()
