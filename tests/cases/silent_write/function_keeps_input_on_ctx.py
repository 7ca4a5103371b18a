"""A custom Function keeps its input as an attribute, which autograd never checks."""

import torch
from torch import nn

torch.manual_seed(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        gate = ctx.x.sigmoid()
        return gradient * gate * (1 + ctx.x * (1 - gate))


model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
for _ in range(3):
    x = model(torch.randn(8, 4))
    x += Swish.apply(x)  # culprit; twin: x = x + Swish.apply(x)
    optimizer.zero_grad()
    x.square().mean().backward()
    optimizer.step()
