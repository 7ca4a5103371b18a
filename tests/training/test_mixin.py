import copy
import pickle

import lightning
import pytest
import torch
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
)  # fmt: skip
from marks import blamed
from torch import nn
from torch.utils.checkpoint import checkpoint

import safetrain
from safetrain import Phase, SafeTrainError, SafeTrainMixin

SETTINGS = {
    "plain": dict,
    "accumulating": lambda: {"accumulate_grad_batches": 4, "gradient_clip_val": 0.5},
    "bf16": lambda: {"precision": "bf16-mixed"},
    "fp16": lambda: {"plugins": half_precision(init_scale=256.0, growth_interval=3)},
    "cuda": lambda: {"accelerator": "cuda", "devices": 1, "plugins": half_precision("cuda", init_scale=256.0)},
}
CASES = [
    pytest.param(cls, name, marks=[pytest.mark.cuda] * (name == "cuda"))
    for cls in (Classifier, WithDummy, Manual)
    for name in SETTINGS
    if (cls, name) != (Manual, "accumulating")
]


@pytest.mark.parametrize(("cls", "setting"), CASES)
def test_a_correct_module_ends_bit_identical(cls, setting, no_audits):
    stock = fit(cls, max_epochs=2, **SETTINGS[setting]())
    rng = torch.get_rng_state()
    mixed = fit(guarded(cls), max_epochs=2, **SETTINGS[setting]())
    assert_same_state(stock, mixed)
    assert torch.equal(rng, torch.get_rng_state()) and (stock.seen, stock.calls) == (mixed.seen, mixed.calls)
    assert stock.trainer.callback_metrics == mixed.trainer.callback_metrics
    assert stock.mean_loss.weight == mixed.mean_loss.weight and stock.global_step == mixed.global_step
    assert stock.trainer.precision_plugin.state_dict() == mixed.trainer.precision_plugin.state_dict()
    assert not mixed.safetrain_report.findings and not mixed.safetrain_report.notes


@pytest.mark.parametrize("start", [0, 5])
@pytest.mark.parametrize(("cls", "setting"), CASES)
def test_an_overwrite_ends_with_the_weights_of_its_twin(cls, setting, start, no_audits, capsys):
    twin = fit(cls, **SETTINGS[setting]())
    repaired = fit(guarded(cls), lambda module, _: module.calls > start, **SETTINGS[setting]())
    assert_same_state(twin, repaired)
    assert (twin.seen, twin.trainer.callback_metrics) == (repaired.seen, repaired.trainer.callback_metrics)
    (finding,) = repaired.safetrain_report.findings
    assert finding.repaired and blamed(finding)
    assert capsys.readouterr().err.count("repaired[ST101]") == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_late_overwrite_inside_a_checkpoint(reentrant, no_audits):
    class Checkpointed(Classifier):
        def gate(self, h, faulty):
            return checkpoint(lambda t: Classifier.gate(self, t, faulty).sin(), h, use_reentrant=reentrant)

    assert_same_state(fit(Checkpointed), fit(guarded(Checkpointed), lambda _, batch_idx: batch_idx == 7))


def test_a_write_through_data_is_repaired_and_stays_out_of_the_graph():
    class Rounding(WithDummy):
        def gate(self, h, faulty):
            gate = h.sigmoid()
            gate = gate if faulty else gate.clone()
            gate.data.round_()
            return gate

    assert_same_state(fit(Rounding), fit(guarded(Rounding), lambda *_: True))


def test_a_step_that_cannot_be_replayed_stops_and_names_the_line(no_audits):
    noise = iter(range(100))

    class Unrepeatable(Classifier):
        def gate(self, h, faulty):
            return super().gate(h + next(noise) / 100, faulty)

    with pytest.raises(SafeTrainError, match="cannot be replayed") as stop:
        fit(guarded(Unrepeatable), lambda _, batch_idx: batch_idx >= 5)
    assert blamed(stop.value.findings[0])


def test_hooks_overridden_without_super_and_a_module_that_stays_picklable():
    class Overriding(SafeTrainMixin, Classifier):
        def setup(self, stage): ...
        def configure_callbacks(self):
            return []

        def on_fit_start(self): ...
        def on_train_batch_end(self, *arguments):
            pickle.dumps(self.body)
            assert not {"training_step", "log"} & vars(copy.copy(self)).keys()

    assert blamed(fit(Overriding, lambda *_: True).safetrain_report.findings[0])


def test_the_wrong_base_order_is_refused():
    with pytest.raises(TypeError, match=r"class Wrong\(SafeTrainMixin, LightningModule\)"):

        class Wrong(lightning.LightningModule, SafeTrainMixin): ...


def test_the_preflight_comes_before_validation_and_rehearses_late_phases():
    class Late(SafeTrainMixin, WithDummy):
        def preflight_phases(self):
            return [Phase("early"), Phase("late", epoch=20)]

        def validation_step(self, batch, batch_idx):
            assert blamed(self.safetrain_report.findings[0])

    module = Late(lambda module, _: module.current_epoch == 20)
    trainer().fit(module, loader(), loader())
    assert "phase `late`" in module.safetrain_report.findings[0].notes[-1]


@pytest.mark.parametrize("cls", [Classifier, WithDummy, Manual])
@pytest.mark.parametrize(
    ("spoil", "code"),
    [
        (torch.Tensor.detach, "ST601"),
        (lambda loss: loss * torch.nan, "ST602"),
        (lambda loss: (loss * 0).sqrt(), "ST602"),
    ],
)
def test_the_preflight_stops_an_unhealthy_step_before_any_update(cls, spoil, code):
    class Unhealthy(SafeTrainMixin, cls):
        def loss(self, *arguments):
            return spoil(super().loss(*arguments))

    module = Unhealthy()
    before = module.head.weight.clone()
    with pytest.raises(SafeTrainError, match=code):
        trainer().fit(module, loader())
    assert torch.equal(before, module.head.weight)


@pytest.mark.parametrize("cls", [Classifier, WithDummy])
def test_idle_parameters_are_notes(cls):
    class Idle(SafeTrainMixin, cls):
        def configure_optimizers(self):
            self.spare = nn.Parameter(torch.ones(1))
            return torch.optim.SGD([self.spare, *self.body.parameters()], lr=0.1)

    report = fit(Idle).safetrain_report
    assert not report.findings and report.peak_memory > 0
    assert "no gradient: `spare`" in report.notes[0] and "no optimizer: `head.weight`" in report.notes[1]


class Poisoned(SafeTrainMixin, Classifier):
    def loss(self, batch, batch_idx):
        return super().loss((batch[0] * (torch.nan if self.faulty(self, batch_idx) else 1), batch[1]), -1)


def test_one_bad_batch_reaches_neither_weights_nor_statistics_nor_schedule(no_audits):
    module = fit(Poisoned, lambda _, batch_idx: batch_idx == 4)
    assert all(tensor.isfinite().all() for tensor in module.state_dict().values())
    assert module.lr_schedulers().last_epoch == 11


def test_a_lasting_nan_stops_and_names_the_first_module(no_audits):
    with pytest.raises(SafeTrainError, match=r"(?s)ST602.*`body\.0` \(Linear\)"):
        fit(Poisoned, lambda _, batch_idx: batch_idx >= 3, data=loader(80))


def test_lazy_layers_and_weight_norm():
    class Odd(WithDummy):
        def __init__(self, lazy):
            super().__init__()
            self.head = nn.LazyLinear(2) if lazy else nn.utils.weight_norm(nn.Linear(8, 2))

    for lazy in (False, True):
        assert_same_state(fit(Odd, lazy), fit(guarded(Odd), lazy))


def test_the_function_leaves_no_trace():
    module, batch = Classifier(lambda *_: True), (torch.randn(4, 5), torch.zeros(4, dtype=torch.long))
    module.head.weight.grad = gradient = torch.ones(2, 8)
    before, x, rng = copy.deepcopy(module), batch[0].clone(), torch.get_rng_state()
    report = safetrain.preflight(module, batch, lambda model, data: model.loss(data, 0))
    assert blamed(report.findings[0])
    assert_same_state(before, module)
    assert (
        torch.equal(x, batch[0]) and torch.equal(rng, torch.get_rng_state()) and (module.calls, module.seen) == (0, [])
    )
    assert module.head.weight.grad is gradient and gradient.eq(1).all() and module.head.bias.grad is None


def test_a_repair_that_watches_one_layer_still_meets_a_new_fault(no_audits):
    class TwoFaults(WithDummy):
        def __init__(self, faulty):
            super().__init__(lambda _, batch_idx: faulty and batch_idx >= 7)
            self.body[2], self.body[3] = nn.Tanh(), nn.Dropout(0.3, inplace=faulty)

        def on_train_batch_end(self, *_):
            assert not self.body[2]._forward_hooks

    repaired = fit(guarded(TwoFaults), True)
    assert_same_state(fit(TwoFaults, False), repaired)
    assert [finding.repaired for finding in repaired.safetrain_report.findings] == [True, True]


def test_a_repair_that_watches_one_operator_still_meets_another(no_audits):
    class Gate(nn.Module):
        def forward(self, h, faulty, late):
            gate = h.sigmoid() if faulty else h.sigmoid().clone()
            return gate.sub_(1) if late else gate.mul_(3)

    class Changing(WithDummy):
        def __init__(self, faulty):
            super().__init__(lambda *_: faulty)
            self.layer = Gate()

        def gate(self, h, faulty):
            return self.layer(h, faulty, self.global_step >= 6)

    assert_same_state(fit(Changing, False), fit(guarded(Changing), True))
