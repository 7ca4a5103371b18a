"""Small modules and a quiet stock Trainer."""

import lightning
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

from safetrain import SafeTrainMixin


def guarded(cls):
    return type(cls.__name__, (SafeTrainMixin, cls), {})


def loader(samples=48, batch_size=4):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 5, generator=generator)
    return DataLoader(TensorDataset(x, (x.sum(1) > 0).long()), batch_size=batch_size, shuffle=True)


def half_precision(device="cpu", **scaler_options):
    return [MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, **scaler_options))]


def trainer(**options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options})


def fit(cls, *arguments, data=None, **options):
    lightning.seed_everything(0, verbose=False)
    module = cls(*arguments)
    trainer(**options).fit(module, data or loader())
    return module


def assert_same_state(first, second, **tolerance):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), **(tolerance or {"rtol": 0, "atol": 0}))


class Classifier(lightning.LightningModule):
    """Has dropout, BatchNorm, a metric and a counter. `faulty` picks the batches that overwrite."""

    def __init__(self, faulty=lambda module, batch_idx: False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)
        self.register_buffer("centre", torch.zeros(8))
        self.faulty, self.calls, self.seen, self.mean_loss = faulty, 0, [], MeanMetric()

    def gate(self, h, faulty):
        gate = h.sigmoid()
        if faulty:
            gate *= 3  # culprit
            return gate
        return gate * 3

    def loss(self, batch, batch_idx):
        x, y = batch
        self.calls += 1
        self.seen.append(float(x.sum()))
        x += torch.randn_like(x) / self.calls
        h = self.body(x)
        self.centre.lerp_(h.detach().float().mean(0), 0.1)
        return F.cross_entropy(self.head(self.gate(h - self.centre, self.faulty(self, batch_idx))), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.mean_loss(loss)
        self.log("loss", loss, on_epoch=True)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class WithDummy(Classifier):
    def dummy_batch(self):
        return torch.randn(4, 5), torch.zeros(4, dtype=torch.long)


class Manual(WithDummy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch, batch_idx)
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.lr_schedulers().step()
