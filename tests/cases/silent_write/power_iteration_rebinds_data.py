"""Hand-written spectral normalisation rebinds `u.data`, and the critic runs on two batches."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 5))
        self.u = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x):
        v = F.normalize(self.weight.data.t() @ self.u.data, dim=0)
        self.u.data = F.normalize(self.weight.data @ v, dim=0)  # culprit
        sigma = self.u.dot(self.weight @ v)  # twin: sigma = self.u.clone().dot(self.weight @ v)
        return F.linear(x, self.weight / sigma).tanh().mean()


critic = Critic()
optimizer = torch.optim.SGD([critic.weight], lr=0.5)
for _ in range(3):
    optimizer.zero_grad()
    (critic(torch.randn(8, 5)) - critic(torch.randn(8, 5) + 1)).backward()
    optimizer.step()
