"""Gradients are zeroed through `.data`, so AdamW moves the head of the task that sat this batch out."""

import torch
from torch import nn

torch.manual_seed(0)
trunk, heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(2))
parameters = [*trunk.parameters(), *heads.parameters()]
optimizer = torch.optim.AdamW(parameters, lr=0.1)
for step in range(4):
    for parameter in parameters:
        if parameter.grad is not None:
            parameter.grad.data.zero_()  # culprit; twin: parameter.grad = None
    heads[step % 2](trunk(torch.randn(8, 4))).square().mean().backward()
    optimizer.step()  # culprit
