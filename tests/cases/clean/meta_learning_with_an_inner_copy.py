"""Reptile: a copy takes the inner steps, and its distance from the original is the outer gradient."""

import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
outer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(3):
    learner = copy.deepcopy(model)
    inner = torch.optim.SGD(learner.parameters(), lr=0.1)
    for x in torch.randn(2, 8, 2):
        inner.zero_grad()
        (learner(x) - 1).square().mean().backward()
        inner.step()
    for slow, fast in zip(model.parameters(), learner.parameters()):
        if slow.grad is None:
            slow.grad = torch.zeros_like(slow)
        slow.grad.data.copy_(slow.data - fast.data)
    outer.step()
