"""Ordinary Lightning code under the mixin and a loss scale, against plain PyTorch in float32."""

import lightning
import pytest
import torch
from lightning_support import Classifier, fit, guarded, half_precision, loader, trainer
from marks import blamed
from torch import nn
from torch.utils.data import DataLoader

from safetrain import SafeTrainError, SafeTrainMixin

BATCHES = torch.randn(10, 4, 3, generator=torch.Generator().manual_seed(0))
OVERFLOWS = (2, 3, 7)


def data():
    return DataLoader(BATCHES, batch_size=None)


class Pair(SafeTrainMixin, lightning.LightningModule):
    def __init__(self, step, fused=False):
        super().__init__()
        self.automatic_optimization = False
        self.first, self.second, self.step, self.fused = nn.Linear(3, 4), nn.Linear(4, 1), step, fused

    def loss(self, x, batch_idx):
        loss = (self.second(self.first(x).tanh()) - 2).square().mean()
        return loss * (1e38 if batch_idx in OVERFLOWS else 1)

    def training_step(self, x, batch_idx):
        with torch.autocast("cpu", enabled=False):  # so that the scale is the only difference from the reference
            self.step(self, self.loss(x, batch_idx), batch_idx)

    def configure_optimizers(self):
        layers = (self.first, self.second)
        optimizers = [torch.optim.SGD(layer.parameters(), lr=0.2, momentum=0.5, fused=self.fused) for layer in layers]
        return optimizers, [
            {"scheduler": torch.optim.lr_scheduler.ExponentialLR(o, 0.9), "interval": "step"} for o in optimizers
        ]


def reference(periods=(1, 1), skipped=OVERFLOWS):
    lightning.seed_everything(0, verbose=False)
    module = Pair(None)
    optimizers, configs = module.configure_optimizers()
    for batch_idx, x in enumerate(BATCHES):
        module.loss(x, -1).backward()
        for optimizer, config, period in zip(optimizers, configs, periods):
            if (batch_idx + 1) % period == 0:
                if not any(batch_idx - back in skipped for back in range(period)):
                    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.5)
                    optimizer.step()
                    config["scheduler"].step()
                optimizer.zero_grad()
    return module.state_dict()


def ordinary(clip, periods=(1, 1)):
    def step(module, loss, batch_idx):
        module.manual_backward(loss)
        for optimizer, scheduler, period in zip(module.optimizers(), module.lr_schedulers(), periods):
            if (batch_idx + 1) % period == 0:
                clip(module, optimizer)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()

    return step


def lightnings_clip(module, optimizer):
    module.clip_gradients(optimizer, 1.5, "norm")


def torchs_clip(module, optimizer):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.5)


def unscaled_by_hand(module, optimizer):
    module.trainer.precision_plugin.scaler.unscale_(optimizer)
    torchs_clip(module, optimizer)


def one_safe_call(module, loss, batch_idx):
    module.safe_update(dict.fromkeys(module.optimizers(), loss), clip_norm=1.5)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("step", [*map(ordinary, (lightnings_clip, torchs_clip, unscaled_by_hand)), one_safe_call])
def test_two_optimizers_with_clipping_under_a_growing_and_overflowing_scale(step, fused, no_audits):
    module = fit(Pair, step, fused, data=data(), plugins=half_precision(init_scale=1024.0, growth_interval=1))
    torch.testing.assert_close(module.state_dict(), reference())
    assert module.trainer.precision_plugin.scaler.get_scale() == 1024 * 2**7 / 2**3  # one update in each iteration


def test_the_scale_may_change_while_one_optimizer_still_accumulates():
    step = ordinary(lightnings_clip, periods=(1, 2))
    module = fit(Pair, step, data=data(), plugins=half_precision(growth_interval=1))
    torch.testing.assert_close(module.state_dict(), reference(periods=(1, 2)))


def test_max_steps_counts_batches_under_safe_update():
    module = fit(Pair, one_safe_call, data=data(), max_steps=2)
    assert module.lr_schedulers()[1].last_epoch == module.global_step == 2


def test_an_idle_optimizer_is_skipped_and_a_shared_parameter_is_unscaled_once():
    class Shared(Pair):
        def configure_optimizers(self):
            self.idle = nn.Parameter(torch.ones(1))
            return [torch.optim.SGD(p, lr=0.1) for p in ([self.second.bias], [self.second.bias], [self.idle])]

    def step(module, loss, batch_idx):
        module.second.bias.grad = None
        module.manual_backward(3 * module.second.bias.sum())
        for optimizer in module.optimizers():
            optimizer.step()

    lightning.seed_everything(0, verbose=False)
    start = Pair(None).second.bias
    module = fit(Shared, step, data=data(), plugins=half_precision())
    torch.testing.assert_close(module.second.bias, start - 10 * 2 * 0.3)


def plain_backward(module, loss, batch_idx):
    loss.backward()  # culprit
    module.optimizers()[0].step()


def raw_step(module, loss, batch_idx):
    module.manual_backward(loss)
    module.optimizers(use_pl_optimizer=False)[0].step()  # culprit


def assigned(module, loss, batch_idx):
    (module.first.bias.grad,) = torch.autograd.grad(loss, module.first.bias)  # culprit
    module.optimizers()[0].step()


@pytest.mark.parametrize(("step", "code"), [(plain_backward, "ST403"), (raw_step, "ST402"), (assigned, "ST403")])
def test_bypassing_the_scaler_stops(step, code):
    with pytest.raises(SafeTrainError, match=code) as stop:
        fit(Pair, step, data=data(), plugins=half_precision())
    assert blamed(stop.value.findings[0])


@pytest.mark.parametrize("fused", [False, True])
def test_a_late_step_before_a_pending_backward_stops_between_audits(fused, no_audits):
    def step(module, loss, batch_idx):
        with torch.autocast("cpu", torch.bfloat16):
            pending = module.second(module.first(BATCHES[0])).sum()
        optimizer = module.optimizers()[1]
        module.zero_grad()
        module.manual_backward(module.loss(BATCHES[0], 0))
        optimizer.step()  # culprit
        if batch_idx == 6:
            module.manual_backward(pending)

    with pytest.raises(SafeTrainError, match="ST201") as stop:
        fit(Pair, step, fused, data=data())
    assert blamed(stop.value.findings[0])


def test_automatic_mode_holds_the_scheduler_on_skipped_steps_and_clips_a_fused_optimizer():
    class Fused(SafeTrainMixin, Classifier):
        def loss(self, batch, batch_idx):
            return super().loss(batch, batch_idx) * (1e38 if batch_idx in OVERFLOWS else 1)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), fused=True)
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "step"}
            ]

    module = fit(Fused, plugins=half_precision(init_scale=64.0), gradient_clip_val=1.0)
    assert module.lr_schedulers().last_epoch == 12 - len(OVERFLOWS)


def test_a_long_run_of_skipped_steps_stops_with_the_cause():
    class Broken(SafeTrainMixin, Classifier):
        def gate(self, h, faulty):
            return h * torch.nan

    with pytest.raises(SafeTrainError, match=r"(?s)ST406.*`head`"):
        fit(Broken, data=loader(400), plugins=half_precision())


def test_a_stock_checkpoints_scale_is_kept(tmp_path):
    fit(Classifier, plugins=half_precision(init_scale=8.0)).trainer.save_checkpoint(tmp_path / "stock.ckpt")
    resumed = trainer(max_epochs=2, plugins=half_precision())
    resumed.fit(guarded(Classifier)(), loader(), ckpt_path=tmp_path / "stock.ckpt")
    assert resumed.precision_plugin.scaler.get_scale() == 8


def test_safe_grad_keeps_a_gradient_that_float16_would_lose():
    def step(module, loss, batch_idx):
        weight = torch.ones((), requires_grad=True)
        tiny = weight.half().float() * 1e-8
        module.found = (torch.autograd.grad(tiny, weight, retain_graph=True)[0], module.safe_grad(tiny, weight)[0])

    plain, safe = fit(Pair, step, data=data(), plugins=half_precision()).found
    assert plain == 0 and safe == pytest.approx(1e-8, rel=1e-2)


def test_safe_update_accumulates_and_flushes_the_last_window():
    module = fit(
        Pair, lambda m, _, i: m.safe_update(m.loss(BATCHES[i], 0), m.optimizers()[0], accumulate=4), data=data()
    )
    lightning.seed_everything(0, verbose=False)
    plain = Pair(None)
    (optimizer, _), (config, _) = plain.configure_optimizers()
    for window in BATCHES.split(4):
        optimizer.zero_grad()
        for x in window:
            (plain.loss(x, 0) / 4).backward()
        optimizer.step()
        config["scheduler"].step()
    torch.testing.assert_close(module.state_dict(), plain.state_dict())
    assert all(parameter.grad is None for parameter in module.parameters())


def test_lookahead_gives_the_meta_gradient_of_finite_differences():
    def step(module, loss, batch_idx):
        x = BATCHES[0].double()

        def outer(factor):
            ahead = module.lookahead(factor * module.first(x).square().mean(), module.first, lr=0.3)
            return torch.func.functional_call(module.first, ahead, x).sin().sum()

        factor = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
        module.found = module.safe_grad(outer(factor), factor)[0], (outer(0.7 + 1e-6) - outer(0.7 - 1e-6)) / 2e-6

    exact, estimate = fit(Pair, step, data=data(), precision="64-true", limit_train_batches=1).found
    torch.testing.assert_close(exact, estimate.detach())
