"""Each parameter has its own optimizer, which steps as soon as that gradient is complete."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 1))
optimizers = {parameter: torch.optim.Adam([parameter], lr=0.05) for parameter in model.parameters()}


def step(parameter):
    optimizers[parameter].step()
    optimizers[parameter].zero_grad()


for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(step)
for _ in range(3):
    model(torch.randn(8, 4)).square().mean().backward()
