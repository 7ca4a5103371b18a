"""With no optimizer, the decoder is updated through `.data` before the encoder's loss is differentiated."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 4)
for _ in range(3):
    x = torch.randn(8, 4)
    code = encoder(x)
    error = F.mse_loss(decoder(code), x)
    for weight, slope in zip(decoder.parameters(), torch.autograd.grad(error, decoder.parameters(), retain_graph=True)):
        weight.data -= 0.5 * slope  # culprit
    # twin: error = F.mse_loss(decoder(code), x)
    for weight, slope in zip(
        encoder.parameters(), torch.autograd.grad(error + code.abs().mean(), encoder.parameters())
    ):
        weight.data -= 0.5 * slope
