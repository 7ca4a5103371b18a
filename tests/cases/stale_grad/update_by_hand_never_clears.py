"""Gradient descent from a first tutorial, with no optimizer and no clearing."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
for _ in range(3):
    # twin: model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()  # culprit
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad  # culprit
