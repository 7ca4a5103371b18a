"""Runs on several ranks under torchrun. Each scenario asserts on every rank, and rank 0 prints its name."""

import itertools
import sys
import warnings

import lightning
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy
from lightning_support import (
    Classifier,
    Manual,
    WithDummy,
    assert_same_state,
    fit,
    guarded,
    half_precision,
    loader,
    trainer,
)
from marks import blamed
from torch import distributed, nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import safetrain.rules.audits
from safetrain import SafeTrainError, SafeTrainMixin

warnings.simplefilter("ignore")
safetrain.rules.audits.OPENING_SECONDS, safetrain.rules.audits.SPACING = 0, 1e9
RANKS, ACCELERATOR = int(sys.argv[1]), sys.argv[2]


def options(**ddp):
    return {"devices": RANKS, "accelerator": ACCELERATOR, "strategy": DDPStrategy(**ddp)}


def assert_ranks_agree(tensors):
    for tensor in tensors:
        first = tensor.detach().clone()
        distributed.broadcast(first, 0)
        assert torch.equal(first, tensor)


def correct_modules_are_bit_identical():
    for cls in (Classifier, WithDummy, Manual):
        stock, mixed = (fit(kind, max_epochs=2, **options()) for kind in (cls, guarded(cls)))
        assert_same_state(stock, mixed)
        assert stock.seen == mixed.seen and not mixed.safetrain_report.findings


def a_late_overwrite_on_one_rank_is_repaired():
    def on_the_last_rank(module, batch_idx):
        return batch_idx >= 5 and module.global_rank == RANKS - 1

    variants = [
        (Classifier, lambda: {**options(), "accumulate_grad_batches": 2}),
        (WithDummy, lambda: options(find_unused_parameters=True, gradient_as_bucket_view=True, bucket_cap_mb=1e-4)),
        (Manual, lambda: {**options(), "plugins": half_precision(ACCELERATOR, init_scale=64.0)}),
    ]
    for cls, settings in variants:
        twin = fit(cls, data=loader(96), **settings())
        repaired = fit(guarded(cls), on_the_last_rank, data=loader(96), **settings())
        assert_same_state(twin, repaired)
        (finding,) = repaired.safetrain_report.findings
        assert blamed(finding) and finding.repaired and finding.ranks == [RANKS - 1]


def a_forward_with_a_collective_is_repaired_too():
    class Talking(Classifier):
        def gate(self, h, faulty):
            mean = h.detach().mean()
            distributed.all_reduce(mean)
            return super().gate(h - mean, faulty)

    repaired = fit(guarded(Talking), lambda module, index: index == 3 and module.global_rank == 0, **options())
    assert_same_state(fit(Talking, **options()), repaired)


def validation_counts_each_sample_once():
    class Averaging(SafeTrainMixin, lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean = MeanMetric()

        def validation_step(self, x, batch_idx):
            self.mean(x)
            self.log("metric", self.mean)
            self.log("mean", x.mean(), sync_dist=True)
            self.log("sum", x.sum(), sync_dist=True, reduce_fx="sum")

    for samples, batch_size in [(1, 2), (5, 1), (5, 2), (5, 3), (7, 2), (6, 3)]:
        values = torch.arange(1.0, samples + 1) ** 2
        (result,) = trainer(**options()).validate(Averaging(), DataLoader(values, batch_size), verbose=False)
        mean, total = values.mean().item(), values.sum().item()
        assert result == pytest.approx({"metric": mean, "mean": mean, "sum": total}), (samples, batch_size, result)


class Paths(SafeTrainMixin, lightning.LightningModule):
    def __init__(self, step):
        super().__init__()
        self.automatic_optimization, self.step = False, step
        self.weights, self.norm = (
            nn.ParameterList(torch.ones(2) for _ in range(RANKS + 1)),
            nn.BatchNorm1d(5, affine=False),
        )

    def training_step(self, batch, batch_idx):
        self.norm(batch[0])
        self.step(self, self.optimizers())

    def everything(self):
        return sum(weight.sum() for weight in self.weights) * (1 + self.global_rank)

    def validation_step(self, batch, batch_idx):
        assert_ranks_agree(self.buffers())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1.0, momentum=0.9)


def safe_update_averages_paths_that_differ_by_rank():
    module = Paths(lambda module, _: module.safe_update(module.weights[module.global_rank].sum()))
    trainer(limit_train_batches=1, limit_val_batches=1, **options()).fit(module, loader(), loader())
    assert [weight[0].item() for weight in module.weights] == pytest.approx([1 - 1 / RANKS] * RANKS + [1])


def averaging_by_hand_is_accepted():
    def step(module, optimizer):
        optimizer.zero_grad()
        module.everything().backward()
        for weight in module.weights:
            distributed.all_reduce(weight.grad)
        optimizer.step()

    assert_ranks_agree(fit(Paths, step, **options()).weights)


def bypassing_the_average_stops():
    def plain_backward(module, optimizer):
        module.everything().backward()
        optimizer.step()

    def assigned(module, optimizer):
        (module.weights[0].grad,) = torch.autograd.grad(module.everything(), module.weights[0])
        optimizer.step()

    def partial_backward(module, optimizer):
        module.manual_backward(module.weights[0].sum() * module.global_rank)
        optimizer.step()

    for step in (plain_backward, assigned, partial_backward):
        module = Paths(step)
        with pytest.raises(SafeTrainError, match="ST501"):
            trainer(**options()).fit(module, loader())
        assert module.weights[0].eq(1).all()


def stop_on_the_last_rank():
    class Stopping(SafeTrainMixin, Classifier):
        calls_made = itertools.count()

        def gate(self, h, faulty):
            return super().gate(h + next(self.calls_made) / 100, faulty)  # cannot be replayed

    fit(Stopping, lambda module, index: index == 3 and module.global_rank == RANKS - 1, **options())


for name in sys.argv[3:]:
    globals()[name]()
    if distributed.get_rank() == 0:
        print("passed", name, flush=True)
