"""A federated server clears to zeros, and adds each client's change through `.grad.data`."""

import torch
from torch import nn

torch.manual_seed(0)
server = nn.Linear(3, 1)
optimizer = torch.optim.SGD(server.parameters(), lr=1.0, momentum=0.9)
for parameter in server.parameters():
    parameter.grad = torch.zeros_like(parameter)
for _ in range(3):
    optimizer.zero_grad(set_to_none=False)
    for data in torch.randn(2, 8, 3):
        slopes = torch.autograd.grad(server(data).square().mean(), list(server.parameters()))
        for parameter, slope in zip(server.parameters(), slopes):
            parameter.grad.data.add_(slope, alpha=0.05)
    optimizer.step()
