"""The networks, their weights, their loss and their schedule."""

import copy
import runpy

import pytest
import torch
from safetrain.recipes.culane.network import dilated_resnet
from safetrain.recipes.culane.passing import RESA, SCNN
from support import REPOSITORY, components
from torch.nn import functional as F
from torchvision.models import ResNet50_Weights, resnet50

from safetrain import InputError

PLAIN = runpy.run_path(REPOSITORY / "scripts/benchmarks/culane.py")
NAMES = ["resa_culane", "scnn_culane"]
SMALL = ["data.image_size=[32,64]", "data.batch_size=2"]
PUBLISHED_PARAMETERS = {
    "resa_culane": {
        "backbone": 8_543_296,
        "channel_reducer": 131_328,
        "spatial_conv": 2_949_120,
        "decoder": 238_981,
        "lane_classifier": 613_737,
    },
    "scnn_culane": {
        "backbone": 23_508_032,
        "channel_reducer": 262_400,
        "scnn_layer": 590_336,
        "classifier": 5_765,
        "lane_classifier": 576_644,
    },
}
UPSTREAM_KEYS = {
    "resa_culane": """backbone.layer3.5.bn3.bias channel_reducer.bn1.running_var spatial_conv.conv_l.4.weight
        decoder.layers.2.follows.1.conv1x3_2.bias decoder.layers.0.interpolate_bn.weight decoder.output_proj.bias
        lane_classifier.layers.1.weight lane_classifier.layers_final.1.bias lane_classifier.linear2.bias""",
    "scnn_culane": """backbone.layer4.0.downsample.1.bias channel_reducer.conv1.weight scnn_layer.conv_u.bias
        classifier.0.conv.weight lane_classifier.linear1.weight""",
}


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture(scope="module")
def resnet():
    return resnet50(replace_stride_with_dilation=[False, True, True]).eval()


@pytest.mark.parametrize(
    ("name", "total", "entries", "logits"),
    [("resa_culane", 12_476_462, 445, (288, 800)), ("scnn_culane", 24_943_177, 338, (36, 100))],
)
def test_full_size(name, total, entries, logits):
    with torch.device("meta"):
        network = components(name, "demo=false")[0].network
        outputs = network(torch.empty(2, 3, 288, 800))
    assert {part: count(module) for part, module in network.named_children()} == PUBLISHED_PARAMETERS[name]
    assert (count(network), len(network.state_dict())) == (total, entries)
    assert set(UPSTREAM_KEYS[name].split()) <= set(network.state_dict())
    assert [output.shape for output in outputs] == [(2, 5, *logits), (2, 4)]


def test_backbone_is_torchvisions(resnet):
    ours = dilated_resnet([3, 4, 6, 3], 64).eval()
    ours.load_state_dict({key: value for key, value in resnet.state_dict().items() if not key.startswith("fc.")})
    images = torch.randn(1, 3, 48, 64)
    with torch.no_grad():
        assert torch.equal(ours(images), torch.nn.Sequential(*list(resnet.children())[:-2])(images))


@pytest.mark.parametrize(("kind", "plain", "writes"), [(RESA, "plain_resa", 20), (SCNN, "plain_scnn", 266)])
def test_message_passing(kind, plain, writes):
    torch.manual_seed(0)
    block = kind(4).double()
    features = torch.randn(2, 4, 36, 100, dtype=torch.float64, requires_grad=True)
    outputs = block(features), PLAIN[plain](block, features)
    gradients = [torch.autograd.grad(output.square().sum(), [features, *block.parameters()]) for output in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*gradients)

    block.overwrite = True
    overwritten = block(features.relu())
    torch.testing.assert_close(overwritten, PLAIN[plain](block, features.relu()))
    with pytest.raises(RuntimeError, match=f"is at version {writes};"):
        overwritten.sum().backward()


def test_resa_reads_the_published_distances():
    block, rows = RESA(1, alpha=0), torch.arange(36.0)[:, None] * 100 + torch.arange(100)
    firsts = []
    for conv in [*block.conv_d, *block.conv_u, *block.conv_r, *block.conv_l]:
        conv.register_forward_pre_hook(lambda _, inputs: firsts.append(divmod(int(inputs[0][0, 0, 0, 0]), 100)))
    block(rows[None, None])
    assert firsts[:10] == [(row, 0) for row in (1, 2, 4, 9, 18, 35, 34, 32, 27, 18)]
    assert firsts[10:] == [(0, column) for column in (3, 6, 12, 25, 50, 97, 94, 88, 75, 50)]


@pytest.mark.parametrize("name", NAMES)
def test_loss_is_the_published_one_and_reaches_every_parameter(name):
    task, data = components(name, *SMALL, "task.background_weight=0.4", "task.existence_weight=0.1")
    batch = data.on_after_batch_transfer(data.dummy_batch(), 0)
    batch["masks"][:, :5], batch["existence"][0] = 255, 0
    task.eval()
    logits, existence = task.network(batch["images"])
    scores = F.interpolate(logits, (32, 64), mode="bilinear", align_corners=True).log_softmax(1)[:, :, 5:]
    labels = batch["masks"][:, None, 5:].long()
    weights = torch.where(labels == 0, 0.4, 1.0)
    chance = torch.where(batch["existence"] == 1, existence.sigmoid(), 1 - existence.sigmoid())
    expected = -(weights * scores.gather(1, labels)).sum() / weights.sum() - 0.1 * chance.log().mean()

    loss = sum(task.losses(batch).values())
    torch.testing.assert_close(loss, expected)
    loss.backward()
    assert all(parameter.grad.any() for parameter in task.parameters())


@pytest.mark.parametrize(("name", "rate", "steps"), [("resa_culane", 0.06, 53_328), ("scnn_culane", 0.08, 133_320)])
def test_published_settings(name, rate, steps):
    with torch.device("meta"):
        task, data = components(name, "demo=false", "optimizer.fused=false")
    settings = task.build_optimizer(task.parameter_groups()).defaults
    assert [settings[key] for key in ("lr", "momentum", "weight_decay", "nesterov")] == [rate, 0.9, 1e-4, False]
    assert (task.class_weights.shape, task.existence_weight, data.rotation) == ((5,), 0.1, 3)
    assert 12 * 88_880 // task.published_batch == steps
    factors = [task.schedule(step, steps // 12, steps) for step in (0, 250, 500, (steps + 500) // 2, steps)]
    assert factors == pytest.approx([0, 0.5, 1, 0.5**0.9, 0])


@pytest.mark.parametrize("name", NAMES)
def test_backbone_comes_from_the_first_imagenet_weights(name, resnet, tmp_path, monkeypatch):
    asked = []

    def download(url, path):
        asked.append(url)
        torch.save(resnet.state_dict(), path)

    monkeypatch.setattr(torch.hub, "get_dir", lambda: tmp_path)
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    task, _ = components(name, "demo=false")
    assert not asked
    task.load_pretrained()
    assert asked == [ResNet50_Weights.IMAGENET1K_V1.url]
    assert all(
        torch.equal(value, resnet.state_dict()[key]) for key, value in task.network.backbone.state_dict().items()
    )


def test_unusable_weights_stop_the_run(tmp_path):
    task, _ = components("resa_culane", f"task.pretrained={tmp_path}/weights.pth")
    with pytest.raises(InputError, match=r"task\.pretrained=random"):
        task.load_pretrained()
    torch.save({"stem.weight": torch.zeros(1)}, tmp_path / "weights.pth")
    with pytest.raises(InputError, match="must be a torchvision ResNet"):
        task.load_pretrained()


@pytest.mark.parametrize("head", ["lane_classifier", "aux_head"])
@pytest.mark.parametrize("name", NAMES)
def test_upstream_checkpoints_load(name, head):
    task, _ = components(name, *SMALL)
    state = {key: value + 1 for key, value in task.network.state_dict().items()}
    task.load_upstream(
        {"model": {key.replace("lane_classifier", head): state[key] for key in state}, "optimizer": None}
    )
    torch.testing.assert_close(dict(task.network.state_dict()), state)


def test_sizes_that_the_decoder_cannot_restore_are_refused():
    with pytest.raises(InputError, match="multiples of 8"):
        components("resa_culane", "data.image_size=[100,200]")


@pytest.mark.parametrize("name", NAMES)
def test_the_benchmarks_step_computes_the_same_gradient(name):
    task, data = components(name, *SMALL, "task.background_weight=0.4", "task.existence_weight=0.1")
    batch = data.on_after_batch_transfer(data.dummy_batch(), 0)
    batch["images"] = batch["images"].double()
    plain = copy.deepcopy(task.double())
    torch.set_default_dtype(torch.float64)
    try:
        with torch.random.fork_rng(devices=[]):
            PLAIN["plain_step"](plain, torch.device("cpu"))(batch)
    finally:
        torch.set_default_dtype(torch.float32)
    sum(task.losses(batch).values()).backward()
    for ours, theirs in zip(task.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-6)
