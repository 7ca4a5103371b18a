"""The network and its checkpoints, against the architecture written out in plain PyTorch with upstream's keys."""

from collections import OrderedDict

import pytest
import torch
from safetrain.recipes.farl_lapa.checkpoints import load_backbone, load_trained
from safetrain.recipes.farl_lapa.head import conv_of_resized
from safetrain.recipes.farl_lapa.network import FaceParser
from support import components
from torch import nn
from torch.nn import functional as F

from safetrain import InputError

WIDTH, GRID, DEPTH, FEATURE_BLOCKS = 8, 6, 6, (1, 2, 3, 5)


def small(grid=GRID, **options):
    return FaceParser(grid * 4, 4, WIDTH, 2, FEATURE_BLOCKS, WIDTH, dropout=0.0, **options)


def named(**children):
    return nn.Sequential(OrderedDict(children))


def unit(inputs, kernel):
    conv = nn.Conv2d(inputs, WIDTH, kernel, padding=kernel // 2, bias=False)
    return named(conv=conv, bn=nn.BatchNorm2d(WIDTH), relu=nn.ReLU())


def to(features, side):
    return F.interpolate(features, (side, side), mode="bilinear")


def clip_tower(grid):
    def block():
        mlp = named(c_fc=nn.Linear(WIDTH, 4 * WIDTH), c_proj=nn.Linear(4 * WIDTH, WIDTH))
        attention = nn.MultiheadAttention(WIDTH, 2, batch_first=True)
        return named(ln_1=nn.LayerNorm(WIDTH), attn=attention, ln_2=nn.LayerNorm(WIDTH), mlp=mlp)

    tower = named(
        conv1=nn.Conv2d(3, WIDTH, 4, 4, bias=False),
        ln_pre=nn.LayerNorm(WIDTH),
        transformer=named(resblocks=nn.ModuleList(block() for _ in range(DEPTH))),
        ln_post=nn.LayerNorm(WIDTH),
    )
    tower.class_embedding = nn.Parameter(torch.randn(WIDTH))
    tower.positional_embedding = nn.Parameter(torch.randn(1 + grid * grid, WIDTH))
    tower.proj = nn.Parameter(torch.randn(WIDTH, 512))
    return tower


class Upstream(nn.Module):
    def __init__(self):
        super().__init__()
        up = [nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2) for _ in range(3)]
        fpns = [nn.Sequential(up[0], nn.BatchNorm2d(WIDTH), nn.GELU(), up[1]), up[2], nn.Identity(), nn.MaxPool2d(2, 2)]
        self.backbone = named(visual=clip_tower(GRID), fpns=nn.ModuleList(fpns))
        self.backbone.register_buffer("image_mean", torch.tensor([[[[0.48145466]], [[0.4578275]], [[0.40821073]]]]))
        self.backbone.register_buffer("image_std", torch.tensor([[[[0.26862954]], [[0.26130258]], [[0.27577711]]]]))
        head = named(
            psp_modules=nn.ModuleList(nn.Sequential(nn.AdaptiveAvgPool2d(n), unit(WIDTH, 1)) for n in (1, 2, 3, 6)),
            bottleneck=unit(5 * WIDTH, 3),
            lateral_convs=nn.ModuleList(unit(WIDTH, 1) for _ in range(3)),
            fpn_convs=nn.ModuleList(unit(WIDTH, 3) for _ in range(3)),
            fpn_bottleneck=unit(4 * WIDTH, 3),
            conv_seg=nn.Conv2d(WIDTH, 11, 1),
        )
        self.head = named(head=head)
        with torch.no_grad():  # so that no two norms or biases are interchangeable
            for parameter in self.parameters():
                parameter += 0.1 * torch.randn_like(parameter)

    def forward(self, images):
        tower, head = self.backbone.visual, self.head.head
        x = tower.conv1((to(images, 4 * GRID) - self.backbone.image_mean) / self.backbone.image_std).flatten(2).mT
        x = tower.ln_pre(torch.cat([tower.class_embedding.expand(len(x), 1, -1), x], 1) + tower.positional_embedding)
        outputs = []
        for block in tower.transformer.resblocks:
            x = x + block.attn(*[block.ln_1(x)] * 3)[0]
            hidden = block.mlp.c_fc(block.ln_2(x))
            x = x + block.mlp.c_proj(hidden * torch.sigmoid(1.702 * hidden))
            outputs.append(x[:, 1:].mT.reshape(-1, WIDTH, GRID, GRID))
        maps = [adapter(outputs[index]) for adapter, index in zip(self.backbone.fpns, FEATURE_BLOCKS)]
        l3 = head.bottleneck(torch.cat([maps[3], *(to(pool(maps[3]), GRID // 2) for pool in head.psp_modules)], 1))
        l2 = head.lateral_convs[2](maps[2]) + to(l3, GRID)
        l1 = head.lateral_convs[1](maps[1]) + to(l2, 2 * GRID)
        l0 = head.lateral_convs[0](maps[0]) + to(l1, 4 * GRID)
        levels = [head.fpn_convs[0](l0), head.fpn_convs[1](l1), head.fpn_convs[2](l2), l3]
        merged = head.fpn_bottleneck(torch.cat([to(level, 4 * GRID) for level in levels], 1))
        return to(head.conv_seg(merged), images.shape[-1])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_full_size_has_the_published_parameters_and_optimizer():
    with torch.device("meta"):
        task, data = components("farl_lapa", "demo=false", "optimizer.fused=false")
    network = task.network
    assert count(network) == 161_582_603
    assert [count(network.backbone.visual), count(network.backbone.fpns)] == [86_644_224, 7_081_728]
    groups = task.build_optimizer(task.parameter_groups()).param_groups
    assert [(group["lr"], group["weight_decay"], sum(p.numel() for p in group["params"])) for group in groups] == [
        (1e-3, 1e-5, 7_081_728 + 67_856_651),
        (1e-4, 1e-5, 86_644_224 - 394_752),
    ]
    assert [task.schedule(step, 455, 136_500) for step in (0, 200 * 455 - 1, 200 * 455)] == [1, 1, 0.1]
    assert (task.average_decay, task.pretrained, data.batch_size, data.warp.size) == (0.999, "farl_ep16", 5, 512)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_upstream_checkpoint_gives_upstream_logits_and_gradients(layout):
    upstream, network = Upstream().double(), small().double().to(memory_format=layout)
    load_trained(network, {"networks": {"main": Upstream().state_dict(), "main_ema": upstream.state_dict()}})
    images, labels = torch.rand(3, 3, 28, 28, dtype=torch.float64), torch.randint(11, (3, 28, 28))
    logits = [model(images) for model in (network, upstream)]
    torch.testing.assert_close(*logits)
    for output in logits:
        F.cross_entropy(output, labels).backward()

    gradients = small().double()  # holds upstream's gradients under our keys
    found = {key: torch.zeros_like(p) if p.grad is None else p.grad for key, p in upstream.named_parameters()}
    load_trained(gradients, {**upstream.state_dict(), **found})
    for (name, parameter), expected in zip(network.named_parameters(), gradients.parameters()):
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, expected.detach(), msg=name)
        else:
            assert not expected.any(), name


def test_normalisation_is_clips():
    for name, buffer in Upstream().backbone.named_buffers(recurse=False):
        assert torch.equal(getattr(small().backbone, name), buffer)


@pytest.mark.parametrize(("side", "target"), [(1, 8), (3, 28), (7, 14), (7, 28), (5, 5)])
def test_taps_before_resizing_equal_the_convolution_after(side, target):
    features, weight = torch.randn(2, 4, side, side).double(), torch.randn(5, 4, 3, 3).double()
    expected = F.conv2d(to(features, target), weight, padding=1)
    torch.testing.assert_close(conv_of_resized(features, weight, target), expected)


def test_reported_form_fails_in_stock_torch_but_has_the_same_forward():
    safe, reported = small(), small(inplace_sum=True)
    reported.load_state_dict(safe.state_dict())
    images = torch.rand(3, 3, 24, 24)
    logits = reported(images)
    assert torch.equal(logits, safe(images))
    with pytest.raises(RuntimeError, match=r"\[3, 8, 6, 6\]\], which is output 0 of Relu\w*, is at version 1"):
        logits.sum().backward()


def farl_file(tower):
    visual = {f"module.visual.{key}": value.half() for key, value in tower.state_dict().items()}
    return {**visual, "module.visual.mask_token": torch.zeros(1), "module.positional_embedding": torch.zeros(77, 4)}


def test_pretrained_file_loads_with_its_positions_resized(tmp_path):
    tower = clip_tower(grid=3).half().float()
    torch.save({"state_dict": farl_file(tower), "epoch": 16}, tmp_path / "farl.pth")
    sizes = ["model.input_size=24", "model.patch_size=4", "model.width=8", "model.feature_blocks=[1,2,3,5]"]
    task, _ = components("farl_lapa", f"task.pretrained={tmp_path / 'farl.pth'}", *sizes)
    task.load_pretrained()
    visual, table = task.network.backbone.visual, tower.positional_embedding
    grid = F.interpolate(table[1:].reshape(1, 3, 3, WIDTH).permute(0, 3, 1, 2), (6, 6), mode="bicubic")
    torch.testing.assert_close(visual.pos_embed[0], torch.cat([table[:1], grid.permute(0, 2, 3, 1).reshape(36, -1)]))
    assert torch.equal(visual.blocks[5].attn.qkv.weight, tower.transformer.resblocks[5].attn.in_proj_weight)


def test_timm_keys_load_too():
    source, target = small().backbone, small().backbone
    load_backbone(target, {**source.visual.state_dict(), "head.bias": torch.zeros(512)})
    torch.testing.assert_close(target.visual.state_dict(), source.visual.state_dict())


def test_weights_that_do_not_fit_are_refused():
    state = farl_file(clip_tower(3))
    del state["module.visual.ln_pre.bias"]
    with pytest.raises(InputError, match=r"1 missing \(first: norm_pre.bias\)"):
        load_backbone(small().backbone, state)
    with pytest.raises(InputError, match=r"another shape \(first: backbone.visual.pos_embed"):
        load_trained(small(grid=4), Upstream().state_dict())


@pytest.mark.parametrize("setting", ["model.feature_blocks=[3,2,1,0]", "model.input_size=81", "model.heads=5"])
def test_impossible_sizes_name_their_setting(setting):
    with pytest.raises(InputError, match=setting.split("=")[0]):
        components("farl_lapa", setting)
