"""The state is detached in place between windows; afterwards L-BFGS takes over the same weights."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
rnn, series = nn.LSTM(2, 2), torch.randn(12, 3, 2)
optimizer, state = torch.optim.SGD(rnn.parameters(), lr=0.1), None
for window in series.split(4):
    output, state = rnn(window, state)
    optimizer.zero_grad()
    F.mse_loss(output, window).backward()
    optimizer.step()
    for part in state:
        part.detach_()
polish = torch.optim.LBFGS(rnn.parameters(), max_iter=3, line_search_fn="strong_wolfe")


def closure():
    polish.zero_grad()
    loss = F.mse_loss(rnn(series)[0], series)
    loss.backward()
    return loss


polish.step(closure)
