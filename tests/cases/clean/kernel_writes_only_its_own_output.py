"""A foreign kernel fills a fresh tensor, and a second Function declares its in-place write."""

import ctypes

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        ctx.save_for_backward(result)
        ctypes.memmove(result.data_ptr(), x.data_ptr(), x.nbytes)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].isfinite()


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        np.exp(x.detach().numpy(), out=x.detach().numpy())
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    optimizer.zero_grad()
    Copy.apply(Exp.apply(model(torch.randn(8, 4)))).mean().backward()
    optimizer.step()
