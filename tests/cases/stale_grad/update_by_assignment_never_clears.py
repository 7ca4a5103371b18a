"""Gradient descent by assigning to `.data`, with no optimizer and no clearing."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()  # culprit
    for parameter in model.parameters():
        parameter.data = parameter.data - 0.1 * parameter.grad.data
        # twin: parameter.grad.data.zero_()
