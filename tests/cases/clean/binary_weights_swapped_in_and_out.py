"""BinaryConnect: binary weights for forward and backward, real ones for the step."""

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 6), nn.Hardtanh(inplace=True), nn.Linear(6, 1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for _ in range(3):
    real = [parameter.data.clone() for parameter in model.parameters()]
    for parameter in model.parameters():
        parameter.data = parameter.data.sign()
    loss = model(torch.randn(8, 4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    for parameter, value in zip(model.parameters(), real):
        parameter.data.copy_(value)
    optimizer.step()
