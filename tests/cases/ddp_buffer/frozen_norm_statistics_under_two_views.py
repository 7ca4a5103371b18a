"""Rank 1 holds its own statistics when the second view's forward replaces them with rank 0's."""

import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 3)
        self.register_buffer("mean", torch.zeros(3))
        self.register_buffer("variance", torch.ones(3))

    def forward(self, x):
        hidden = self.linear(x)
        self.variance = self.variance.lerp(hidden.detach().var(0), 0.5)
        variance = self.variance  # twin: variance = self.variance.clone()
        return F.batch_norm(hidden, self.mean.clone(), variance)  # culprit


def main(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Tower())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        views = [model(torch.randn(8, 4) * (rank + 1)) for _ in range(2)]  # culprit
        optimizer.zero_grad()
        F.mse_loss(*views).backward()
        optimizer.step()
    if rank == 0:
        print("RESULT", model.module.linear.weight.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, (f"{folder}/store",), nprocs=2, start_method="fork")
