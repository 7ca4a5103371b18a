"""Tiny set-ups that use every kind of state that a resumed run must get back."""

import multiprocessing
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, LightningDataModule, LightningModule
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchmetrics import MeanMetric, MetricCollection

from safetrain import Task
from safetrain.data import RecipeData


def noise():
    return 0.1 * (random.random() + float(np.random.random()) + float(torch.rand(())))


def network(width: int = 16):
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.2), nn.Linear(width, 1))


def decay(step, per_epoch, total):
    return 0.5 ** (step / per_epoch)


def fp16():
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3))


class Points(Dataset):
    def __init__(self, count, noisy):
        self.inputs, self.noisy = torch.randn(count, 4, generator=torch.Generator().manual_seed(count)), noisy

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + (noise() if self.noisy else 0), self.inputs[index].sum(0, keepdim=True), index


class Stream(IterableDataset):
    def __iter__(self):
        points = Points(24, noisy=False)
        return (points[index] for index in range(len(points)))


class CountingLoader:
    """Has a state of its own, as torchdata's StatefulDataLoader does."""

    def __init__(self, batches):
        self.batches, self.served = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for _ in range(self.served % len(self), len(self)):
            self.served += 1
            yield self.batches[(self.served + (self.served - 1) // len(self)) % len(self)]

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class ToyData(RecipeData):
    """With a root, it has as many samples as that folder has files."""

    def write_demo(self, root):
        for number in range(48):
            (root / str(number)).touch()

    def dataset(self, split):
        return Points(len(list(self.root.iterdir())), noisy=True) if split == "train" else Points(12, noisy=False)

    def dummy_batch(self):
        return torch.randn(self.batch_size, 4), torch.randn(self.batch_size, 1), torch.arange(self.batch_size)


class ToyTask(Task):
    headline = "val/closeness"

    def __init__(self, *, pretrained: str | None = None, nan_from: int = 10**9, **common):
        super().__init__(**common)
        self.pretrained, self.nan_from = pretrained, nan_from

    def load_pretrained(self):
        if self.pretrained:
            self.network.load_state_dict(torch.load(self.pretrained))

    def losses(self, batch):
        inputs = batch[0] + (torch.nan if self.global_step >= self.nan_from else noise())
        return {"error": F.mse_loss(self.network(inputs).float(), batch[1])}

    def infer(self, batch):
        return self.evaluated(batch[0])

    def build_metric(self):
        return MetricCollection({"closeness": MeanMetric()})

    def score(self, metric, batch, predictions):
        metric.update(-(predictions - batch[1]).abs())


class TwoRates(ToyTask):
    """Steps one optimizer in every batch, and another in every third."""

    def __init__(self, **common):
        super().__init__(**common)
        self.automatic_optimization = False

    def configure_optimizers(self):
        return [self.build_optimizer(part.parameters()) for part in (self.network[:2], self.network[2:])]

    def training_step(self, batch, batch_idx):
        for optimizer, batches in zip(self.optimizers(), (1, 3)):
            self.safe_update(self.losses(batch)["error"], optimizer, accumulate=batches)


class OwnData(LightningDataModule):
    def __init__(self, kind: str = "shuffled", num_workers: int = 0):
        super().__init__()
        self.kind, self.num_workers = kind, num_workers

    def train_dataloader(self):
        if self.kind == "stream":
            return DataLoader(Stream(), 4)
        if self.kind == "stateful":
            return CountingLoader(list(DataLoader(Points(24, noisy=False), 4)))
        generator = torch.Generator().manual_seed(3) if self.kind == "private" else None
        return DataLoader(Points(24, noisy=True), 4, shuffle=True, num_workers=self.num_workers, generator=generator)

    def val_dataloader(self):
        return DataLoader(Points(12, noisy=False), 2)


class OwnModule(LightningModule):
    """Knows nothing of safetrain. Its learning rate follows a mean that it logs over each epoch."""

    headline = "val/closeness"

    def __init__(self, net, manual: bool = False, unsaveable: bool = False):
        super().__init__()
        self.save_hyperparameters({"net": net, "home": Path("somewhere"), "rate": np.float64(0.05)}, logger=False)
        self.net, self.automatic_optimization, self.unsaveable = net, not manual, unsaveable
        self.error = MeanMetric()
        self.register_buffer("temperature", torch.tensor(1.0))
        self.register_buffer("mask", torch.tensor(-torch.inf))
        self.gain = None

    def on_train_epoch_start(self):
        self.gain = 1 + 0.1 * self.current_epoch  # in no checkpoint
        self.temperature *= 0.9  # in the checkpoint

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.net(batch[0] * self.temperature + noise()).float() * self.gain, batch[1])
        self.error(loss.detach())
        self.log("train/loss", loss, on_epoch=True, sync_dist=True)
        self.log("train/error", self.error, on_step=False, on_epoch=True)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        if batch_idx % 2 or self.trainer.is_last_batch:
            self.optimizers().step()
            self.optimizers().zero_grad()
        return None

    def validation_step(self, batch, batch_idx):
        self.log("val/closeness", -(self.net(batch[0] + noise()) - batch[1]).abs().mean(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        if not self.automatic_optimization:
            return optimizer
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "train/loss_epoch"}}

    def on_save_checkpoint(self, checkpoint):
        if self.unsaveable:
            checkpoint["extras"] = {"activation": nn.ReLU()}


class Send(Callback):
    """Sends a signal `during` the batch after `step` updates, or during the validation that follows those updates.

    `to` is `rank`, `workers`, or `group` for both. With no `rank`, every rank does it.
    """

    def __init__(self, name: str, step: int, to: str = "rank", rank: int | None = None, during: str = "training"):
        self.number, self.step, self.to, self.rank, self.during = signal.Signals[name], step, to, rank, during

    def _send(self, trainer, stage):
        if (stage, trainer.global_step) != (self.during, self.step) or self.rank not in (None, trainer.global_rank):
            return
        self.step = -1
        workers = [worker.pid for worker in multiprocessing.active_children()] if self.to != "rank" else []
        assert workers or self.to == "rank"
        if workers:  # from a third process, as a scheduler would: a worker obeys its own rank's SIGTERM
            os.system(f"kill -{self.number.value} {' '.join(map(str, workers))}")
        if self.to != "workers":
            os.kill(os.getpid(), self.number)

    def on_train_batch_start(self, trainer, *_):
        self._send(trainer, "training")

    def on_validation_batch_start(self, trainer, *_):
        self._send(trainer, "validation")


class StuckForks(Callback):
    """The first and third process that each rank forks never return from `fork`."""

    def __init__(self):
        self.forks = 0
        os.register_at_fork(before=self._count, after_in_child=lambda: self.forks in (1, 3) and time.sleep(600))

    def _count(self):
        self.forks += 1


class Record(Callback):
    """Appends each batch's epoch, learning rate, sample indices and first random numbers to a file for each rank."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        draws = [random.getstate()[1][1], np.random.get_state()[1][1], torch.initial_seed()]
        row = [
            trainer.current_epoch,
            trainer.optimizers[0].param_groups[0]["lr"],
            batch[2].tolist(),
            [*map(int, draws)],
        ]
        with Path(f"seen-{trainer.global_rank}").open("a") as file:
            print(row, file=file)


class Spoil(Callback):
    """After `step` updates, makes one of the `weights` NaN, fills the `disk`, or has a rank `raise` or `pause`."""

    def __init__(self, what: str, step: int):
        self.what, self.step = what, step

    def on_train_batch_end(self, trainer, pl_module, *_):
        if trainer.global_step != self.step:
            return
        if self.what == "weights":
            pl_module.averaged[0].bias[0] = torch.nan
        elif self.what == "disk" and trainer.is_global_zero:
            (pl_module.output_dir / "checkpoints" / ".last.ckpt.partial").symlink_to("/dev/full")
        elif self.what == "raise" and trainer.global_rank == trainer.world_size - 1:
            raise KeyError("a bug on one rank")
        elif self.what == "pause":
            Path("paused").touch()
            time.sleep(300)
