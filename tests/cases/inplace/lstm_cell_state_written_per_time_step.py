"""A hand-written recurrence keeps its states in one tensor, and reads the row that it wrote last."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
cell, head = nn.LSTMCell(3, 5), nn.Linear(5, 1)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=0.05)
for _ in range(3):
    series = torch.randn(4, 2, 3)
    hidden, memory = torch.zeros(5, 2, 5), torch.zeros(2, 5)
    for t, x in enumerate(series):
        h, memory = cell(x, (hidden[t], memory))  # twin: h, memory = cell(x, (hidden[t].clone(), memory))
        hidden[t + 1] = h  # culprit
    optimizer.zero_grad()
    F.mse_loss(head(hidden[1:]), series.sum(-1, keepdim=True)).backward()
    optimizer.step()
