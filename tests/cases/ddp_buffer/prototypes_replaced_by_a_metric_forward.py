"""Each rank keeps its own prototypes, and a forward for a metric broadcasts rank 0's before backward."""

import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn


class Prototypes(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 3)
        self.register_buffer("bank", torch.randn(5, 3))

    def forward(self, x):
        codes = self.embed(x)
        if torch.is_grad_enabled():
            self.bank[:2] = codes[:2].detach()
        return F.linear(codes, self.bank)  # culprit; twin: return F.linear(codes, self.bank.clone())


def train(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    torch.manual_seed(rank)
    network = Prototypes()
    wrapped = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.1)
    for x, y in zip(torch.randn(3, 6, 4), torch.randint(5, (3, 6))):
        loss = F.cross_entropy(wrapped(x), y)
        hits = wrapped(x.flip(1)).argmax(1).eq(y).sum()  # culprit
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if rank == 0:
        print("RESULT", network.embed.weight.tolist(), int(hits))
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(train, (f"{folder}/store",), nprocs=2, start_method="fork")
