"""Cream's search space, children and retraining, against figures measured on upstream's code and against timm."""

import json
from functools import partial

import pytest
import torch
from safetrain.recipes.cream.architectures import PUBLISHED, Architecture, choose_child, write_best_paths
from safetrain.recipes.cream.network import ChildNet, SuperNet
from safetrain.recipes.cream.space import SearchSpace, block_flops, path_flops, slots, space_for_budget
from support import components, fit
from timm.models import MobileNetV3
from timm.models._efficientnet_blocks import SqueezeExcite
from timm.models._efficientnet_builder import decode_arch_def, round_channels
from timm.scheduler import CosineLRScheduler, StepLRScheduler
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from safetrain import InputError
from safetrain.cli.compose import compose
from safetrain.cli.schema import build

PATH = ((4,), (1, 2), (0,), (5, 3), (2,))


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def multiply_adds(network, side, *path):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        network.eval()(torch.zeros(1, 3, side, side), *path)
    return counter.get_total_flops() // 2


@pytest.mark.parametrize(
    ("slot", "operation", "costs"),
    [
        (0, 0, [21.828704, 11.808656, 8.198, 12.006112, 11.307456]),
        (0, 5, [44.711568, 22.20208, 14.174448, 21.791952, 18.136032]),
        (1, 5, [46.22384, 25.307248, 20.2804, 27.9768, 25.40832]),
    ],
)
def test_block_costs(slot, operation, costs):
    assert [block_flops(list(slots(stage, 2))[slot], operation) for stage in range(5)] == costs


@pytest.mark.parametrize(
    ("budget", "depths", "resolution"),
    [
        ((0, 600), (4, 4, 4, 4, 4), 224),
        ((0, 500), (2, 4, 4, 4, 4), 224),
        ((0, 400), (2, 2, 4, 4, 3), 224),
        ((0, 300), (1, 2, 3, 3, 3), 224),
        ((0, 200), (1, 1, 3, 2, 1), 224),
        ((195, 200), (1, 1, 3, 3, 1), 224),
        *(((0, most), (1,) * 5, side) for most, side in [(100, 224), (60, 192), (50, 160), (30, 128), (14, 96)]),
    ],
)
def test_a_budget_sets_depths_and_resolution(budget, depths, resolution):
    assert space_for_budget(*budget) == SearchSpace(depths, resolution)


@pytest.mark.parametrize(("budget", "cause"), [((600, 700), "reaches"), ((0, 1), "fits"), ((300, 200), "empty")])
def test_impossible_budgets_are_refused(budget, cause):
    with pytest.raises(InputError, match=cause):
        space_for_budget(*budget)


def test_the_full_supernet_has_upstreams_size():
    network = components("cream_supernet", "demo=false")[0].network
    assert (count(network), count(network.blocks[3][4]), count(network.meta_layer)) == (29_809_073, 963_160, 4_001)
    extremes = [((operation,) * 4,) * 5 for operation in (0, 5)]
    assert [round(multiply_adds(network, 224, path) / 1e6, 1) for path in extremes] == [283.9, 551.1]
    assert [round(path_flops(path), 1) for path in extremes] == [297.8, 571.5]
    keys = {"blocks.0.0.0.conv_pw.weight", "blocks.5.3.5.se.conv_expand.bias", "blocks.6.0.0.conv.weight"}
    assert keys < set(network.state_dict())


@pytest.mark.parametrize(
    ("name", "side", "parameters", "macs"),
    [
        (14, 64, 2_673_096, 13_188_608),
        (43, 96, 4_398_600, 40_655_232),
        (114, 160, 4_410_120, 109_623_680),
        (287, 224, 6_044_368, 276_262_016),
        (481, 224, 7_713_360, 460_398_080),
        (604, 224, 9_695_624, 578_698_368),
    ],
)
def test_published_children_have_upstreams_size(name, side, parameters, macs):
    config = compose("cream_retrain", ["demo=false", f"model=cream_{name}"])
    network, data = build(config, "model"), build(config, "data")
    assert (data.image_size, count(network), multiply_adds(network, side)) == (side, parameters, macs)
    if side == 224:  # the name is ptflops' count, which adds the stem's BatchNorm and the classifier to the estimate
        assert int(path_flops(PUBLISHED[name].path) + (2 * 16 * 112**2 + 1281 * 1000) / 1e6) == name


def test_a_child_equals_timms_network_and_loads_the_averaged_weights():
    definition = [
        ["ds_r1_k3_s1_e1_c16_se0.25"],
        ["ir_r1_k3_s2_e4_c24_se0.25"],
        ["ir_r1_k5_s2_e6_c40_se0.25", "ir_r1_k3_s1_e6_c40_se0.25"],
        ["ir_r1_k5_s2_e6_c80_se0.25", "ir_r1_k3_s1_e6_c80_se0.25"],
        ["ir_r3_k5_s1_e6_c96_se0.25"],
        ["ir_r2_k5_s2_e6_c192_se0.25"],
        ["cn_r1_k1_s1_c320"],
    ]
    excite = partial(SqueezeExcite, gate_layer="hard_sigmoid", force_act_layer=nn.ReLU, rd_round_fn=round_channels)
    reference = MobileNetV3(decode_arch_def(definition), num_classes=6, act_layer=nn.SiLU, se_layer=excite).double()
    task = components("cream_retrain", "model=cream_43", "model.dropout=0")[0].double()
    task.load_upstream({"state_dict": task.network.state_dict(), "state_dict_ema": reference.state_dict()})
    images = torch.randn(4, 3, 64, 64, dtype=torch.float64)
    torch.testing.assert_close(task.network(images), reference(images))


def test_a_path_of_the_supernet_is_that_child():
    network = SuperNet(SearchSpace((1, 2, 1, 2, 1), 224), num_classes=6)
    child = ChildNet(Architecture(PATH, 224), num_classes=6, dropout=0.0)
    child.load_state_dict(network.child(PATH).state_dict())
    images = torch.randn(2, 3, 64, 64)
    logits = network(images, PATH)
    assert torch.equal(logits, child(images))
    logits.sum().backward()
    assert list(network.path_parameters(PATH)) == [name for name, p in network.named_parameters() if p.grad is not None]


@pytest.mark.parametrize(
    ("name", "epochs", "reference"),
    [
        (43, 500, partial(StepLRScheduler, decay_t=2.4, decay_rate=0.973, warmup_prefix=False)),
        (604, 510, partial(CosineLRScheduler, t_initial=500, lr_min=1e-5)),
    ],
)
def test_retraining_rates_are_timms(name, epochs, reference):
    config = compose("cream_retrain", ["demo=false", f"model=cream_{name}"])
    schedule = build(config.task, "schedule")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.064)
    scheduler = reference(optimizer, warmup_t=3, warmup_lr_init=1e-6)
    assert config.trainer.max_epochs == epochs
    for epoch in range(epochs):
        scheduler.step(epoch)
        rate = config.optimizer.lr * schedule(7 * epoch + 6, 7, 7 * epochs)
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])


def test_retraining_takes_path_and_resolution_from_a_search(tmp_path):
    file = tmp_path / "best_paths.json"
    write_best_paths(file, [(PUBLISHED[14].path, 60.0), (PATH, 50.0)], 160, demo=False)
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    task, data = components("cream_retrain", "demo=false", f"child.best_paths={tmp_path}", "child.place=2")
    kernels = [[block.conv_dw.kernel_size[0] for block in stage] for stage in task.network.blocks[1:6]]
    assert (kernels, data.image_size) == ([[7], [3, 5], [3], [7, 5], [5]], 160)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not JSON"),
        ([], "must look like"),
        ({"resolution": 224, "paths": []}, "lists no path"),
        ({"resolution": "224", "paths": [{"operations": PATH}]}, "resolution"),
        *(
            ({"resolution": 224, "paths": [{"operations": [*PATH[:4], *last]}]}, "takes 5 lists")
            for last in ([], [[]], [[6]], [[-1]], [[True]], [3])
        ),
    ],
)
def test_a_bad_file_of_paths_names_its_fault(tmp_path, content, cause):
    file = tmp_path / "paths.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=cause):
        choose_child(14, str(file))


@pytest.mark.long
def test_the_retraining_demo_learns(tmp_path):
    assert fit("cream_retrain", tmp_path)["val/top1"] >= 80
    assert json.loads((tmp_path / "findings.json").read_text())["findings"] == []
