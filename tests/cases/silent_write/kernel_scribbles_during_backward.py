"""A foreign backward kernel builds its result in the input, which the layer before it has yet to read."""

import ctypes

import torch
from torch import nn

torch.manual_seed(0)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        result = (2 * x * gradient).contiguous()
        ctypes.memmove(x.data_ptr(), result.data_ptr(), x.nbytes)  # culprit; twin: pass
        return result


model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(4):
    optimizer.zero_grad()
    Square.apply(model(torch.randn(8, 4)).sigmoid()).mean().backward()
    optimizer.step()
