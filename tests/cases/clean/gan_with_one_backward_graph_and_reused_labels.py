"""The generator's graph waits through the critic's step, and the labels are refilled after each backward."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
generator, critic = nn.Linear(2, 4), nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))
generator_optimizer, critic_optimizer = (torch.optim.Adam(net.parameters(), lr=0.05) for net in (generator, critic))
label = torch.empty(8, 1)
for _ in range(3):
    critic.zero_grad()
    F.binary_cross_entropy_with_logits(critic(torch.randn(8, 4)), label.fill_(1)).backward()
    fake = generator(torch.randn(8, 2))
    F.binary_cross_entropy_with_logits(critic(fake.detach()), label.fill_(0)).backward()
    critic_optimizer.step()
    generator.zero_grad()
    F.binary_cross_entropy_with_logits(critic(fake), label.fill_(1)).backward()
    generator_optimizer.step()
