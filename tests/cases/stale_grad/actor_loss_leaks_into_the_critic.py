"""Each optimizer is cleared after its own step, so the actor's loss stays in the critic's gradients."""

import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 2), nn.Linear(2, 1)
actor_optimizer, critic_optimizer = (torch.optim.SGD(net.parameters(), lr=0.2) for net in (actor, critic))


def update(optimizer, loss):
    # twin: optimizer.zero_grad()
    loss.backward()  # culprit
    optimizer.step()
    optimizer.zero_grad()


for _ in range(3):
    update(critic_optimizer, (critic(torch.randn(8, 2)) - 1).square().mean())
    update(actor_optimizer, -critic(actor(torch.randn(8, 3))).mean())
