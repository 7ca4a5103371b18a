"""The distances save the codebook before it is rewritten, but no backward goes through them."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder, codebook = nn.Linear(4, 2), nn.Linear(2, 4), nn.Embedding(5, 2)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters(), *codebook.parameters()], lr=0.05)
for _ in range(3):
    x = torch.randn(8, 4)
    z = encoder(x)
    distances = codebook.weight.square().sum(1) - 2 * z @ codebook.weight.t()
    nearest = distances.argmin(1)
    quantised = codebook(nearest).detach()
    codebook.weight.data.mul_(0.9).index_add_(0, nearest, 0.1 * z.data)
    optimizer.zero_grad()
    (F.mse_loss(decoder(z + (quantised - z).detach()), x) + F.mse_loss(z, quantised)).backward()
    optimizer.step()
