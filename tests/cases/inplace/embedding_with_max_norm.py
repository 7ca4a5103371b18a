"""`max_norm` renormalises the table in the lookup, after a tied decoder has used it."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
table = nn.Embedding(6, 4, max_norm=1.0)
encode = nn.Linear(3, 4)
optimizer = torch.optim.SGD([*table.parameters(), *encode.parameters()], lr=0.5)
for _ in range(3):
    query, tokens = encode(torch.randn(5, 3)), torch.randint(6, (5,))
    logits = query @ table.weight.t()  # twin: logits = query @ table.weight.clone().t()
    looked_up = table(tokens)  # culprit
    optimizer.zero_grad()
    (F.cross_entropy(logits, tokens) + F.mse_loss(query, looked_up)).backward()
    optimizer.step()
