import math

import lightning
import pytest
import torch
from lightning_support import trainer
from safetrain.recipes.edgeai_mbv3lite.network import mobilenetv3_lite
from safetrain.recipes.imagenet.metric import TopK
from support import components
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from safetrain.cli.compose import compose
from safetrain.training.checkpoints import load_for_evaluation

NAME = "edgeai_mbv3lite"


@pytest.mark.parametrize(
    ("variant", "parameters", "multiply_adds", "entries", "epochs", "strong_augmentation"),
    [
        ("small", 2_081_216, 56_051_648, 208, 150, False),
        ("large", 3_970_752, 215_082_560, 280, 600, True),
        ("x2r", 5_539_288, 679_395_584, 280, 150, False),
    ],
)
def test_each_variant_is_upstreams(variant, parameters, multiply_adds, entries, epochs, strong_augmentation):
    overrides = ("demo=false", f"model=mbv3lite_{variant}")
    task, data = components(NAME, *overrides)
    with FlopCounterMode(display=False) as counter:
        task.network.eval()(torch.zeros(1, 3, 224, 224))
    assert sum(parameter.numel() for parameter in task.network.parameters()) == parameters
    assert (counter.get_total_flops() // 2, len(task.network.state_dict())) == (multiply_adds, entries)
    assert not any(isinstance(module, nn.Hardswish) for module in task.network.modules())
    assert compose(NAME, overrides).trainer.max_epochs == epochs
    assert (data.augmentation.auto_augment, data.augmentation.erasing == 0.2) == (strong_augmentation,) * 2


@pytest.mark.parametrize("epochs", [150, 600])
def test_the_optimizer_gets_the_published_rate_in_each_epoch(epochs):
    task, _ = components(NAME, "demo=false")
    task.network, task._require_room_for_labels = nn.Linear(2, 2), lambda: None
    rates = []

    class Record(lightning.Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    batches = torch.utils.data.DataLoader([{"images": torch.ones(2), "labels": 0}] * 2)
    trainer(max_epochs=epochs, callbacks=[Record()], limit_val_batches=0).fit(task, batches)
    published = [1e-4, *(0.1 * e / 5 for e in range(1, 6))]
    published += [0.05 * (1 + math.cos(math.pi * e / epochs)) for e in range(6, epochs)]
    assert rates[::2] == rates[1::2] == pytest.approx(published, rel=1e-9)


def test_the_reported_form_fails_in_plain_pytorch():
    with pytest.raises(RuntimeError, match=r"modified by an inplace operation.*\[2, 1280\]"):
        mobilenetv3_lite(inplace_dropout=True)(torch.randn(2, 3, 32, 32)).sum().backward()


def test_a_checkpoint_in_upstreams_layout_loads(tmp_path):
    state = mobilenetv3_lite("small").state_dict()
    torch.save({"state_dict": state, "epoch": 150, "arch": "small", "best_prec1": 62.7}, tmp_path / "model_best.pth")
    task, _ = components(NAME, "demo=false", "model=mbv3lite_small")
    load_for_evaluation(task, tmp_path / "model_best.pth")
    torch.testing.assert_close(task.network.state_dict(), state, rtol=0, atol=0, check_stride=False)


def test_the_metric_averages_over_images_not_batches():
    logits, labels, metric = (
        torch.randn(23, 10, generator=torch.Generator().manual_seed(0)),
        torch.arange(23) % 10,
        TopK(),
    )
    for rows in (slice(20), slice(20, None)):
        metric.update(logits[rows], labels[rows])
    places = (logits > logits.gather(1, labels[:, None])).sum(1)
    expected = [100 * (places < k).double().mean() for k in (1, 5)] + [nn.functional.cross_entropy(logits, labels)]
    assert [float(value) for value in metric.compute().values()] == pytest.approx(list(map(float, expected)))
