"""The student's gradient flows through a frozen teacher, whose weights are averaged before backward."""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
student = nn.Linear(4, 4)
teacher = nn.Linear(4, 4).requires_grad_(False)
optimizer = torch.optim.SGD(student.parameters(), lr=0.3)
for _ in range(3):
    x = torch.randn(8, 4)
    loss = F.mse_loss(teacher(student(x)), x)
    optimizer.zero_grad()
    # twin: loss.backward()
    for slow, fast in zip(teacher.parameters(), student.parameters()):
        slow.data.mul_(0.5).add_(fast.data, alpha=0.5)  # culprit
    loss.backward()  # twin: pass
    optimizer.step()
