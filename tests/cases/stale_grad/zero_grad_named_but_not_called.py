"""The parentheses are missing."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)


def train_step(x):
    optimizer.zero_grad  # noqa: B018  # culprit; twin: optimizer.zero_grad()
    model(x).square().mean().backward()  # culprit
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()  # culprit


for _ in range(3):
    train_step(torch.randn(8, 4))
