"""A parameter that the forward itself rewrites, with two forwards for each backward."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.temperature = nn.Linear(4, 4), nn.Parameter(torch.tensor(0.6))

    def forward(self, x):
        with torch.no_grad():
            self.temperature.clamp_(0.01, 0.5)  # culprit
        return self.project(x) / self.temperature  # twin: return self.project(x) / self.temperature.clone()


model = Scorer()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
for _ in range(3):
    loss = sum(F.cross_entropy(model(torch.randn(4, 4)), torch.arange(4)) for _ in range(2))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
