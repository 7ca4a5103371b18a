"""A pointer network marks each visited node in the mask that earlier steps have used."""

import torch
from torch import nn

torch.manual_seed(0)
score = nn.Linear(2, 1)
optimizer = torch.optim.SGD(score.parameters(), lr=0.3)
for _ in range(3):
    cities, visited, log_likelihood = torch.rand(4, 5, 2), torch.zeros(4, 5, dtype=torch.bool), 0
    for _ in range(3):
        policy = torch.distributions.Categorical(logits=score(cities).squeeze(-1).masked_fill(visited, -1e9))
        choice = policy.sample()
        log_likelihood += policy.log_prob(choice)
        visited.scatter_(1, choice[:, None], True)  # culprit; twin: visited = visited.scatter(1, choice[:, None], True)
    optimizer.zero_grad()
    (-log_likelihood * torch.rand(4)).mean().backward()
    optimizer.step()
