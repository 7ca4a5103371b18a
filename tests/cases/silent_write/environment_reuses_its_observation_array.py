"""An episode's observations all share the one array that the environment updates."""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Walk:
    def __init__(self):
        self.state = np.ones(3, dtype=np.float32)

    def step(self, action):
        self.state[action] += 0.5  # culprit
        return -float(self.state.std())


policy, env = nn.Linear(3, 3), Walk()
optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
for _ in range(3):
    loss = 0
    for _ in range(4):
        observation = torch.from_numpy(env.state)  # twin: observation = torch.tensor(env.state)
        choices = torch.distributions.Categorical(logits=policy(observation))
        action = choices.sample()
        loss = loss - choices.log_prob(action) * env.step(int(action))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
