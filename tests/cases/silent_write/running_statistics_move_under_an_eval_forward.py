"""An eval-mode forward is still pending when a train-mode forward moves the statistics that it divided by."""

import torch
from torch import nn

torch.manual_seed(0)
linear, norm = nn.Linear(4, 3), nn.BatchNorm1d(3, momentum=0.5)
optimizer = torch.optim.SGD([*linear.parameters(), *norm.parameters()], lr=0.2)
for _ in range(3):
    source, target = torch.randn(8, 4), 3 * torch.randn(8, 4)
    norm.eval()
    # twin: norm.running_mean, norm.running_var = norm.running_mean.clone(), norm.running_var.clone()
    loss = norm(linear(target)).square().mean()
    norm.train()
    # twin: norm.running_mean, norm.running_var = norm.running_mean.clone(), norm.running_var.clone()
    loss = loss + norm(linear(source)).abs().mean()  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
