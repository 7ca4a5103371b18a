"""Every third step a preview is thresholded in NumPy, in the memory that the sigmoid has saved."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Conv2d(1, 1, 3, padding=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(4):
    images = torch.randn(2, 1, 5, 5)
    mask = model(images).sigmoid()
    loss = F.mse_loss(mask, (images > 0).float())
    if step % 3 == 2:
        preview = mask.detach().cpu().numpy()  # twin: preview = mask.detach().cpu().numpy().copy()
        preview[preview < 0.5] = 0  # culprit
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
