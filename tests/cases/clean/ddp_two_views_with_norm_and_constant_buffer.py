"""The broadcast rewrites a constant with itself, and statistics that a train-mode backward never reads."""

import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Encoder(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 3), nn.BatchNorm1d(3))
        self.register_buffer("gain", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return super().forward(x) * self.gain


def work(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    encoder = nn.parallel.DistributedDataParallel(Encoder(), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1, momentum=0.9)
    for left, right in torch.randn(3, 2, 8, 4):
        optimizer.zero_grad(set_to_none=False)
        F.cosine_similarity(encoder(left), encoder(right)).mean().backward()
        optimizer.step()
    if rank == 0:
        print("RESULT", encoder.module[0].weight.tolist())
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(work, (f"{folder}/store",), nprocs=2, start_method="fork")
