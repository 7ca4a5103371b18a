"""The whole network: its size and keys, and its losses and detections against the method written out for one image."""

import pytest
import torch
from safetrain.recipes.htc.boxes import decode, encode
from safetrain.recipes.htc.composite import DualSwin
from safetrain.recipes.htc.network import HybridTaskCascade
from safetrain.recipes.htc.resnet import ResNet
from safetrain.recipes.htc.structures import Truths, View
from safetrain.recipes.pixels import MEAN, STD
from support import components
from torch.nn import functional as F
from torchvision import ops

from safetrain import InputError

STAGES = [(0.5, (0.1, 0.2), 1), (0.6, (0.05, 0.1), 0.5), (0.7, (0.033, 0.067), 0.25)]
SIDE = 64  # fewer than 256 anchors lie inside, so with few proposals everything is drawn and nothing is random
BOXES = torch.tensor([[4.0, 6, 38, 36], [20, 24, 58, 56], [30, 2, 60, 30]])


def tiny(dual=False, **options):
    torch.manual_seed(0)
    if dual:
        backbone = DualSwin(width=4, depths=(2, 1, 1, 1), heads=(1, 1, 1, 1), drop_path=0)
    else:
        backbone = ResNet(width=4, depths=(1, 1, 1, 1))
    sizes = {"width": 6, "hidden_width": 16, "head_depth": 1, "train_proposals": 60, "test_proposals": 30}
    network = HybridTaskCascade(backbone=backbone, num_classes=3, **{"detections": 8, **sizes, **options})
    for head in network.roi_head.bbox_head:
        head.fc_reg.weight.data.normal_(0, 0.1)
        head.fc_cls.weight.data.normal_(0, 0.1)
    return network


def batch(*counts):
    """An image for each count of truths."""
    generator = torch.Generator().manual_seed(1)
    images = len(counts)
    pixels = torch.randint(256, (images, SIDE, SIDE, 3), dtype=torch.uint8, generator=generator)
    masks = torch.randint(2, (sum(counts), 8, 8), dtype=torch.uint8, generator=generator)
    stuff = torch.randint(183, (images, 8, 8), dtype=torch.uint8, generator=generator)
    stuff[:, 0] = 255
    valid = torch.arange(3) < torch.tensor(counts)[:, None]
    labels = torch.tensor([2, 0, 1]).repeat(images, 1)
    truths = Truths(
        BOXES * valid[..., None], labels, valid, masks.repeat_interleave(8, 1).repeat_interleave(8, 2), stuff
    )
    return View(pixels, torch.tensor([[62.0, 64.0]] * images), torch.ones(images, 2)), truths


def align(maps, boxes, size, stride):
    return ops.roi_align(maps, [boxes], size, 1 / stride, 0, True)


def assign(boxes, truths, positive, negative):
    if not len(truths):
        return torch.full((len(boxes),), -1)
    overlaps = ops.box_iou(truths, boxes)
    best, assigned = overlaps.max(0)
    assigned[best < positive], assigned[best < negative] = -2, -1
    for truth, row in enumerate(overlaps):
        if row.max() >= negative:
            assigned[row == row.max()] = truth
    return assigned


class OneImage:
    """The heads on one image's pyramid. Every box here is small enough to be pooled from P2."""

    def __init__(self, network, levels):
        self.heads, self.levels = network.roi_head, levels
        self.rpn = [[level[0] for level in field] for field in network.rpn_head(levels)]
        semantic = self.heads.semantic_head
        resized = [F.interpolate(level, levels[1].shape[2:], mode="bilinear", align_corners=True) for level in levels]
        hidden = semantic.convs(sum(conv(level) for conv, level in zip(semantic.lateral_convs, resized)))
        self.embedding, self.stuff_logits = semantic.conv_embedding(hidden), semantic.conv_logits(hidden)

    def proposals(self, count):
        found = []
        for anchors, logits, deltas in zip(*self.rpn):
            best = logits.argsort(descending=True)[:count]
            boxes = ops.clip_boxes_to_image(decode(anchors[best], deltas[best]), (64, 62))
            found.append(torch.cat([boxes, logits[best, None]], 1)[ops.nms(boxes, logits[best], 0.7)].detach())
        found = torch.cat(found)
        return found[found[:, 4].argsort(descending=True)[:count], :4]

    def pool(self, boxes, size):
        return align(self.levels[0], boxes, size, 4) + F.adaptive_avg_pool2d(align(self.embedding, boxes, 14, 8), size)

    def masks(self, boxes, labels, stage):
        pooled = self.pool(boxes, 14)
        features = self.heads.mask_head[0].convs(pooled)
        for head in self.heads.mask_head[1 : stage + 1]:
            features = head.convs(pooled + head.conv_res(features))
        head = self.heads.mask_head[stage]
        return head.conv_logits(head.upsample(features).relu())[torch.arange(len(boxes)), labels]

    def sums(self, proposals, truths, labels, bitmaps, stuff):
        """Each loss as its weighted sum and its divisor."""
        anchors, logits, deltas = (torch.cat(field) for field in self.rpn)
        inside = (anchors[:, :2] >= 0).all(1) & (anchors[:, 2] < 62) & (anchors[:, 3] < 64)
        anchors, logits, deltas = anchors[inside], logits[inside], deltas[inside]
        assigned = assign(anchors, truths, 0.7, 0.3)
        used, hit = assigned != -2, assigned >= 0
        targets = encode(anchors[hit], truths[assigned[hit]])
        yield "rpn_class", F.binary_cross_entropy_with_logits(logits, hit.float(), used, reduction="sum"), used.sum()
        yield "rpn_box", F.smooth_l1_loss(deltas[hit], targets, beta=1 / 9, reduction="sum"), used.sum()
        total = F.cross_entropy(self.stuff_logits, stuff[None].long(), ignore_index=255, reduction="sum")
        yield "semantic", 0.2 * total, (stuff != 255).sum()
        for stage, (iou, stds, weight) in enumerate(STAGES):
            boxes = torch.cat([truths, proposals])
            assigned = torch.cat([torch.arange(len(truths)), assign(proposals, truths, iou, iou)])
            hit = assigned >= 0
            logits, deltas = self.heads.bbox_head[stage](self.pool(boxes, 7))
            classes = torch.cat([labels, torch.tensor([3])])[assigned]
            yield f"stage{stage}_class", weight * F.cross_entropy(logits, classes, reduction="sum"), len(boxes)
            refined, targets = decode(boxes, deltas, stds), truths[assigned[hit]]
            if self.heads.giou:
                total = 10 * (1 - ops.generalized_box_iou(refined[hit], targets).diagonal()).sum()
            else:
                total = F.smooth_l1_loss(deltas[hit], encode(boxes[hit], targets, stds), reduction="sum")
            yield f"stage{stage}_box", weight * total, len(boxes)

            proposals = ops.clip_boxes_to_image(refined.detach()[len(truths) :], (64, 62))
            assigned = torch.cat([torch.arange(len(truths)), assign(proposals, truths, iou, iou)])
            boxes, owners = torch.cat([truths, proposals])[assigned >= 0], assigned[assigned >= 0]
            if len(boxes):
                wanted = ops.roi_align(bitmaps[owners, None].float(), list(boxes[:, None]), 28, 1, 0, True)[:, 0] >= 0.5
                logits = self.masks(boxes, labels[owners], stage)
                total = F.binary_cross_entropy_with_logits(logits, wanted.float(), reduction="sum")
                yield f"stage{stage}_mask", weight * total, logits.numel()


def images_of(network, view):
    """For the lead and then any assistant, each image's heads."""
    normalised = (view.pixels - torch.tensor(MEAN)) / torch.tensor(STD)
    normalised[:, :, 62:] = 0
    pyramids = [network.neck(maps) for maps in network.backbone(normalised.permute(0, 3, 1, 2))]
    return [[OneImage(network, [level[None] for level in own]) for own in zip(*levels)] for levels in pyramids]


@pytest.mark.parametrize("options", [{}, {"dual": True, "box_head": "4conv_giou"}], ids=["resnet", "cbv2_4conv"])
def test_losses_and_gradients_equal_the_method_written_out_for_each_image(options):
    network, counts = tiny(**options).eval(), (2, 0, 3)  # `eval`, or BatchNorm would mix the images' RoIs
    view, truths = batch(*counts)
    sums = {}
    passes = images_of(network, view)
    for images, prefix, weight in zip(passes, ("", "assistant_"), (1, 0.5)):
        for number, (image, count, bitmaps) in enumerate(zip(images, counts, truths.masks.split(counts))):
            own = (BOXES[:count], truths.labels[number, :count], bitmaps, truths.stuff[number])
            for name, total, divisor in image.sums(passes[0][number].proposals(60), *own):
                sums.setdefault(prefix + name, []).append((weight * total, divisor))
    expected = {name: sum(total for total, _ in parts) / sum(n for _, n in parts) for name, parts in sums.items()}
    found = network(view, truths)
    assert len(found) == 12 * len(passes) and all(found.values())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    for ours, theirs in zip(*(torch.autograd.grad(sum(terms.values()), trained) for terms in (found, expected))):
        assert (ours - theirs).norm() <= 2e-3 * theirs.norm() + 1e-5


@torch.no_grad()
def test_detections_equal_the_method_written_out_for_each_image():
    network, (view, _) = tiny().eval(), batch(0, 0)
    scale = torch.tensor([2.0, 0.5])
    found = network.detect([view._replace(scales=scale.repeat(2, 1))])
    for image, *detections in zip(images_of(network, view)[0], *found):
        boxes, logits = image.proposals(30), 0
        for head, (_, stds, _) in zip(network.roi_head.bbox_head, STAGES):
            own, deltas = head(image.pool(boxes, 7))
            boxes, logits = ops.clip_boxes_to_image(decode(boxes, deltas, stds), (64, 62)), logits + own / 3
        scores, labels = logits.softmax(1)[:, :3].flatten(), torch.arange(3).repeat(len(boxes))
        boxes = boxes.repeat_interleave(3, 0)
        kept = ops.batched_nms(boxes, scores, labels, 0.5)[:8]
        masks = sum(image.masks(boxes[kept], labels[kept], stage).sigmoid() for stage in range(3)) / 3
        expected = [boxes[kept] / scale.repeat(2), scores[kept], labels[kept], masks]
        torch.testing.assert_close(detections, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_with_augmentation_a_mirrored_image_gives_mirrored_detections():
    network, (view, _) = tiny(soft_nms=True).eval(), batch(0)
    view = view._replace(sizes=torch.full((1, 2), 64.0))
    mirror = view._replace(pixels=view.pixels.flip(2))
    found = network.detect([view, mirror._replace(flipped=True)])
    mirrored = network.detect([mirror, view._replace(flipped=True)])
    torch.testing.assert_close(found.scores, mirrored.scores)
    torch.testing.assert_close(found.boxes[..., [0, 2]], 64 - mirrored.boxes[..., [2, 0]], atol=1e-3, rtol=0)
    torch.testing.assert_close(found.masks, mirrored.masks.flip(-1), atol=1e-3, rtol=0)
    assert not found.scores.allclose(network.detect([view]).scores)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{"semantic": False}, {"dual": True, "box_head": "4conv_giou"}], ids=["r", "cb"])
def test_under_autocast_a_batch_with_no_truth_still_reaches_every_parameter(device, dtype, options):
    network, (view, truths) = tiny(train_proposals=8, **options).to(device), batch(0)
    view, truths = View(*(part.to(device) for part in view[:3])), Truths(*(part.to(device) for part in truths))
    with torch.autocast(device, dtype):
        losses = network(view, truths._replace(stuff=torch.full_like(truths.stuff, 255)))
        assert network.eval().detect([view]).boxes.dtype == torch.float32
    assert {loss.dtype for loss in losses.values()} == {torch.float32}
    assert all((loss > 0) == name.endswith("class") for name, loss in losses.items())
    network.train()
    sum(losses.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters() if parameter.requires_grad)


def test_upstreams_sum_fails_in_plain_pytorch_after_four_writes():
    losses = tiny(inplace_sum=True)(*batch(2))
    with pytest.raises(RuntimeError, match=r"\[1, 6, 8, 8\].*Relu.* version 4; expected version 0"):
        sum(losses.values()).backward()


def full_size(name, *overrides):
    with torch.device("meta"):
        return components(name, "demo=false", *overrides)[0]


@pytest.mark.parametrize(
    ("arguments", "parameters", "frozen"),
    [
        (["htc_coco"], 80_258_293, 225_344),
        (["htc_cbv2_coco"], 230_890_533, 0),
        (["htc_cbv2_coco", "model.box_head=4conv_giou"], 234_825_765, 0),
    ],
)
def test_full_size_parameter_counts(arguments, parameters, frozen):
    task = full_size(*arguments)
    assert sum(parameter.numel() for parameter in task.parameters()) == parameters
    assert (
        sum(parameter.numel() for group in task.parameter_groups() for parameter in group["params"])
        == parameters - frozen
    )


def upstream_layers():
    """The layers of a CBV2-4conv checkpoint with the demo's depths."""
    for copy in ("backbone.cb_modules.0", "backbone.cb_modules.1"):
        for stage in range(4):
            yield f"{copy}.norm{stage}"
            for part in ("norm1", "attn", "attn.qkv", "attn.proj", "norm2", "mlp.fc1", "mlp.fc2"):
                yield from (f"{copy}.layers.{stage}.blocks.{block}.{part}" for block in range(2))
        yield from (f"{copy}.layers.{stage}.downsample.{part}" for stage in range(3) for part in ("norm", "reduction"))
    yield from (f"backbone.cb_modules.0.patch_embed.{part}" for part in ("proj", "norm"))
    yield from (f"backbone.cb_linears.{link}" for link in ("0.1", "0.2", "0.3", "1.1", "1.2", "2.1"))
    yield from (f"neck.{part}_convs.{level}.conv" for part in ("lateral", "fpn") for level in range(4))
    yield from (f"rpn_head.rpn_{part}" for part in ("conv", "cls", "reg"))
    convs = ["convs.0.conv", "convs.1.conv", "conv_logits"]
    for stage in range(3):
        shared = [f"shared_convs.{number}.{part}" for number in range(2) for part in ("conv", "bn")]
        yield from (f"roi_head.bbox_head.{stage}.{part}" for part in (*shared, "shared_fcs.0", "fc_cls", "fc_reg"))
        yield from (f"roi_head.mask_head.{stage}.{part}" for part in (*convs, "upsample", *["conv_res.conv"][:stage]))
    laterals = [f"lateral_convs.{level}.conv" for level in range(5)]
    yield from (f"roi_head.semantic_head.{part}" for part in (*laterals, *convs, "conv_embedding.conv"))


def test_an_upstream_checkpoint_loads_by_key_with_cocos_categories():
    task, _ = components("htc_cbv2_coco", "model.box_head=4conv_giou", "model.num_classes=80")
    state = {key: torch.ones_like(value) for key, value in task.network.state_dict().items()}
    assert {key.rpartition(".")[0] for key in state} == set(upstream_layers())
    index = {"backbone.cb_modules.0.layers.0.blocks.0.attn.relative_position_index": torch.zeros(49, 49)}
    task.load_upstream({"meta": {}, "state_dict": state | index})
    assert all((parameter == 1).all() for parameter in task.parameters())
    assert set(range(1, 91)) - set(task.categories) == {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
    del state["rpn_head.rpn_cls.bias"]
    with pytest.raises(InputError, match=r"1 missing \(first: rpn_head.rpn_cls.bias"):
        task.load_upstream({"state_dict": state})


def test_swins_norms_and_position_tables_alone_have_no_decay():
    task, _ = components("htc_cbv2_coco", "model.box_head=4conv_giou")
    optimizer = task.build_optimizer(task.parameter_groups())
    spared = {id(p) for group in optimizer.param_groups if not group["weight_decay"] for p in group["params"]}
    expected = [p for module in task.modules() if isinstance(module, torch.nn.LayerNorm) for p in module.parameters()]
    expected += [parameter for name, parameter in task.named_parameters() if name.endswith("_table")]
    assert spared == set(map(id, expected))


def test_training_starts_from_a_downloaded_classifier(tmp_path, monkeypatch):
    state = {key: value + 1 for key, value in components("htc_coco")[0].network.backbone.state_dict().items()}
    asked = []

    def download(url, target):
        asked.append(url)
        torch.save(state | {"fc.weight": torch.zeros(1)}, target)

    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    task, _ = components("htc_coco", f"task.pretrained={full_size('htc_coco').pretrained}")
    task.load_pretrained()
    assert asked[0].endswith("resnet50-0676ba61.pth")
    torch.testing.assert_close(task.network.backbone.state_dict(), state)


@pytest.mark.parametrize("semantic", [True, False])
def test_a_detector_for_other_classes_gives_all_but_its_class_layers(tmp_path, semantic):
    source = components("htc_coco", "model.num_classes=5")[0].network
    torch.save({"state_dict": {key: value + 1 for key, value in source.state_dict().items()}}, tmp_path / "other.pth")
    task, _ = components("htc_coco", f"task.pretrained={tmp_path / 'other.pth'}", f"model.semantic={semantic}")
    task.load_pretrained()
    heads = task.network.roi_head
    assert heads.bbox_head[2].fc_reg.bias.all() and (not semantic or heads.semantic_head.conv_logits.bias.all())
    assert not heads.bbox_head[2].fc_cls.bias.any() and not heads.mask_head[2].conv_logits.bias.any()


def test_random_weights_are_not_frozen_silently():
    with pytest.raises(InputError, match=r"model\.backbone\.frozen=false"):
        components("htc_coco", "model.backbone.frozen=true")[0].load_pretrained()
