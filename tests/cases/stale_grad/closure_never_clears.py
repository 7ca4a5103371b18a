"""L-BFGS calls its closure many times, and each call adds to the last one's gradients."""

import torch
from torch import nn

torch.manual_seed(0)
model, x = nn.Linear(4, 1), torch.randn(8, 4)
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)


def closure():
    # twin: optimizer.zero_grad()
    loss = (model(x) - 1).square().mean()
    loss.backward()  # culprit
    return loss


for _ in range(2):
    optimizer.zero_grad()
    optimizer.step(closure)  # culprit
