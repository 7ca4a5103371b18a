"""A foreign kernel returns the right result, and leaves its input zeroed."""

import ctypes

import torch
from torch import nn

torch.manual_seed(0)


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = 2 * x
        ctypes.memset(x.data_ptr(), 0, x.nbytes)  # culprit
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


first, second = nn.Linear(4, 6), nn.Linear(6, 1)
optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.1)
for _ in range(4):
    hidden = first(torch.randn(8, 4)).tanh()
    doubled = Doubling.apply(hidden)  # twin: doubled = Doubling.apply(hidden.clone())
    optimizer.zero_grad()
    (second(doubled) - 1).square().mean().backward()
    optimizer.step()
