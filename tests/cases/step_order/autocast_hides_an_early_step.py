"""Backward holds bfloat16 copies of the weights, so plain PyTorch notices nothing."""

import torch
from torch import nn

torch.manual_seed(0)
actor, critic = nn.Linear(3, 2), nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
actor_optimizer, critic_optimizer = (torch.optim.SGD(net.parameters(), lr=0.5) for net in (actor, critic))
cast = torch.autocast("cpu", torch.bfloat16)
for _ in range(3):
    with cast:
        action = actor(torch.randn(8, 3))
        value, critic_loss = critic(action), (critic(action.detach()) - 1).square().mean()
    critic_optimizer.zero_grad()
    critic_loss.backward()
    critic_optimizer.step()  # culprit
    # twin: value = cast(critic)(action)
    actor_optimizer.zero_grad()
    (-value.mean()).backward()
    actor_optimizer.step()
