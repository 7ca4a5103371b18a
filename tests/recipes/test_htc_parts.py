"""Box arithmetic, suppression, pasting and the backbones, each against a plain or a library version."""

import math
import re

import numpy as np
import pytest
import torch
from pycocotools import mask as rle
from safetrain.recipes.htc.boxes import IGNORED, NEGATIVE, clip, decode, draw, encode, match
from safetrain.recipes.htc.composite import DualSwin
from safetrain.recipes.htc.pooling import Pooler
from safetrain.recipes.htc.pyramid import Pyramid
from safetrain.recipes.htc.resnet import ResNet
from safetrain.recipes.htc.results import paste
from safetrain.recipes.htc.rpn import anchors
from safetrain.recipes.htc.structures import Truths
from safetrain.recipes.htc.suppression import best_detections, suppress
from safetrain.recipes.schedule import WarmupDecay
from timm.models.swin_transformer import SwinTransformer as TimmSwin
from torch.nn import functional as F
from torchvision import models, ops

SWIN = {"depths": (2, 2, 2, 2), "heads": (1, 2, 2, 4)}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_boxes(*shape, extent=60, side=40):
    corners = torch.rand(*shape, 2) * extent
    return torch.cat([corners, corners + 2 + torch.rand(*shape, 2) * side], -1)


def scrambled(module):
    for parameter in module.parameters():
        parameter.data.normal_(0, 0.3)
    return module.eval()


def test_anchors_sit_on_cell_corners_unrounded_in_order_of_row_column_and_aspect():
    boxes = anchors(torch.empty(1, 1, 2, 3), 4).view(2, 3, 3, 4)
    assert boxes[0, 0, 0].tolist() == pytest.approx([-22.627, -11.314, 22.627, 11.314], abs=1e-3)
    assert boxes[1, 2, 1].tolist() == [8 - 16, 4 - 16, 8 + 16, 4 + 16]


def test_deltas_follow_the_published_formula_and_are_clamped_both_ways():
    box, target = torch.tensor([10.0, 10, 30, 50]), torch.tensor([10.0, 20, 50, 40])
    deltas = encode(box, target, (0.1, 0.2))
    assert deltas.tolist() == pytest.approx([5, 0, math.log(2) / 0.2, math.log(0.5) / 0.2])
    torch.testing.assert_close(decode(box, deltas, (0.1, 0.2)), target)
    extreme = decode(box, torch.tensor([0.0, 0, 99, -99]))
    assert (extreme[2:] - extreme[:2]).tolist() == pytest.approx([20 * 62.5, 40 / 62.5], rel=1e-4)


def test_clipping_leaves_no_coordinate_outside_the_image_even_after_an_overflow():
    boxes = torch.tensor([[[-3, math.nan, math.inf, 90]]])
    assert clip(boxes, torch.tensor([[50.0, 40.0]])).flatten().tolist() == [0, 0, 50, 40]


@pytest.mark.parametrize(("positive", "negative"), [(0.7, 0.3), (0.5, 0.5)])
def test_matching_equals_a_loop_over_truths(positive, negative):
    # Coarse coordinates make ties, which the rule for a truth's best boxes is about.
    boxes, targets = ((random_boxes(6, count, extent=20) / 8).ceil() + torch.tensor([0, 0, 1, 1]) for count in (40, 5))
    valid, real = torch.rand(6, 40) < 0.8, torch.arange(5) < torch.arange(6)[:, None]
    found = match(boxes, valid, Truths(targets, None, real, None, None), positive=positive, negative=negative)
    assert (found[~valid] == IGNORED).all() and (found[0, valid[0]] == NEGATIVE).all()
    for image in range(1, 6):
        overlaps = ops.box_iou(targets[image, :image], boxes[image, valid[image]])
        best, expected = overlaps.max(0)
        expected[best < positive], expected[best < negative] = IGNORED, NEGATIVE
        for truth, row in enumerate(overlaps):
            if row.max() >= negative:
                expected[row == row.max()] = truth
        assert found[image, valid[image]].tolist() == expected.tolist()


def test_drawing_is_uniform_caps_positives_and_fills_up_with_negatives():
    kinds = torch.tensor([0, NEGATIVE, IGNORED])
    rows = [kinds.repeat_interleave(torch.tensor(counts)) for counts in ([8, 20, 2], [1, 29, 0], [8, 3, 19])]
    drawn = draw(torch.stack(rows).repeat(500, 1), 16, 4)
    counts = (drawn.matches[..., None] == kinds).sum(1)
    assert counts.view(500, 9).unique(dim=0).tolist() == [[4, 12, 0, 1, 15, 0, 4, 3, 9]]
    chances = drawn.indices[::3].flatten().bincount(minlength=30) / 500
    assert chances.tolist() == pytest.approx([4 / 8] * 8 + [12 / 20] * 20 + [0] * 2, abs=0.08)


def test_images_do_not_suppress_each_other():
    boxes, scores = random_boxes(1, 80).repeat(3, 1, 1), torch.randn(3, 80)
    for own_boxes, own_scores, left in zip(boxes, scores, suppress(boxes, scores, 0.3)):
        assert left.isfinite().nonzero()[:, 0].tolist() == sorted(ops.nms(own_boxes, own_scores, 0.3).tolist())


def soft_nms(boxes, scores, least):
    left = {index: score for index, score in enumerate(scores.tolist()) if score > least}
    overlaps = ops.box_iou(boxes, boxes).tolist()
    while left:
        top = max(left, key=left.get)
        yield left.pop(top), top
        left = {i: s * (1 - overlaps[top][i]) if overlaps[top][i] >= 0.5 else s for i, s in left.items()}
        left = {i: s for i, s in left.items() if s >= least}


def hard_nms(boxes, scores, least):
    return [(scores[index].item(), index) for index in ops.nms(boxes, scores, 0.5).tolist() if scores[index] > least]


@pytest.mark.parametrize("plain", [hard_nms, soft_nms])
@pytest.mark.parametrize("count", [15, 130])
def test_detections_are_the_best_after_suppressing_each_class_to_the_end(plain, count):
    boxes, scores = random_boxes(2, 40, extent=10), torch.rand(2, 40, 3)
    boxes[:, 0] = 5  # no area
    found = best_detections(boxes, scores, count=count, iou=0.5, least_score=0.2, soft=plain is soft_nms)
    for own, own_scores, kept, kept_scores, labels in zip(boxes, scores, *found):
        expected = [(*pick, label) for label in range(3) for pick in plain(own, own_scores[:, label], 0.2)]
        best, indices, classes = map(list, zip(*sorted(expected, reverse=True)[:count]))
        assert kept_scores.tolist() == pytest.approx(best + [0] * (count - len(best)), rel=1e-5)
        assert labels[: len(best)].tolist() == classes and kept[: len(best)].equal(own[indices])


@pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools under NumPy 2
def test_pasting_equals_sampling_the_whole_image():
    for box in (random_boxes(30) - 15).tolist():
        mask = F.interpolate(torch.rand(1, 1, 5, 5), 28, mode="bilinear")
        x, y = ((torch.arange(n) + 0.5 - box[k]) / (box[k + 2] - box[k]) * 2 - 1 for k, n in enumerate((70, 50)))
        grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
        sampled = F.grid_sample(mask, grid[None], align_corners=False)[0, 0].numpy()
        clear = np.abs(sampled - 0.5) > 1e-5
        assert (rle.decode(paste(mask[0, 0].numpy(), box, 50, 70)) == (sampled >= 0.5))[clear].all()
    assert rle.area(paste(np.ones((28, 28)), [5, 5, 5, 20], 50, 70)) == 0


def test_each_roi_is_pooled_from_the_level_of_its_size():
    levels = [torch.full((1, 1, 1024 // stride, 1024 // stride), float(stride)) for stride in (4, 8, 16, 32, 64)]
    rois = torch.tensor([[0.0, 20, 20, 20 + side, 20 + side] for side in (448, 9, 111, 112, 223, 224, 447, 950)])
    pooled = Pooler(levels, torch.full((1, 1, 128, 128), 0.5))(rois, 7)
    assert pooled.mean((1, 2, 3)).tolist() == pytest.approx([32.5, 4.5, 4.5, 8.5, 8.5, 16.5, 16.5, 32.5])


def test_the_pyramid_is_torchvisions():
    ours = scrambled(Pyramid([2, 3, 4, 5], 4))
    theirs = ops.FeaturePyramidNetwork([2, 3, 4, 5], 4, ops.feature_pyramid_network.LastLevelMaxPool())
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values())))
    maps = [torch.randn(1, width, side, side + 1) for width, side in zip([2, 3, 4, 5], (20, 10, 5, 3))]
    torch.testing.assert_close(ours(maps), list(theirs(dict(zip("abcd", maps))).values()))


def test_the_resnet_is_torchvisions_with_fixed_statistics_and_trainable_scales():
    theirs = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1]).eval()
    ours = ResNet(depths=(2, 1, 1, 1)).train()
    ours.load_classifier(theirs.state_dict())
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(ours(images)[0][3], torch.nn.Sequential(*list(theirs.children())[:-2])(images))
    assert ours.layer2[0].bn1.weight.requires_grad and not ours.layer1[0].bn1.weight.requires_grad


def test_swin_equals_torchvisions_blocks_on_maps_that_need_padding():
    ours = scrambled(DualSwin(width=4, **SWIN)).cb_modules[0]
    theirs = models.SwinTransformer([4, 4], 4, list(SWIN["depths"]), list(SWIN["heads"]), [7, 7]).eval()
    state = {}
    for key, value in ours.state_dict().items():
        key = re.sub(
            r"layers\.(\d)\.(blocks|downsample)", lambda at: f"{2 * int(at[1]) + 1 + (at[2] != 'blocks')}", key
        )
        for old, new in {"patch_embed.proj": "0.0", "patch_embed.norm": "0.2", "fc1": "0", "fc2": "3"}.items():
            key = key.replace(old, new)
        state[key] = value
    assert all("index" in key for key in theirs.features.load_state_dict(state, strict=False).missing_keys)
    images = torch.randn(2, 3, 256, 288)
    with torch.no_grad():
        for stage, found in enumerate(ours(ours.patch_embed(images))):
            expected = ours.get_submodule(f"norm{stage}")(theirs.features[: 2 * stage + 2](images))
            torch.testing.assert_close(found, expected.permute(0, 3, 1, 2), atol=1e-4, rtol=1e-4)


def test_both_swins_start_from_timms_classifier():
    theirs = TimmSwin(embed_dim=4, depths=SWIN["depths"], num_heads=SWIN["heads"], always_partition=True)
    ours = DualSwin(width=4, **SWIN).eval()
    ours.load_classifier(scrambled(theirs).state_dict())
    images = torch.randn(1, 3, 224, 224)
    expected = F.layer_norm(theirs.layers(theirs.patch_embed(images)), [32]).permute(0, 3, 1, 2)
    for swin in ours.cb_modules:
        torch.testing.assert_close(swin(ours.cb_modules[0].patch_embed(images))[3], expected, atol=1e-4, rtol=1e-4)


def test_each_lead_stage_receives_the_assistants_own_and_coarser_maps():
    backbone, images = scrambled(DualSwin(width=4, **SWIN)), torch.randn(1, 3, 64, 96)
    leading, assisting = backbone(images)
    tokens, lead = backbone.cb_modules[0].patch_embed(images), backbone.cb_modules[1]
    for i in range(4):
        for j in range(i, 4):
            linked = assisting[i] if i == j else backbone.get_submodule(f"cb_linears.{i}.{j - i}")(assisting[j])
            tokens = tokens + linked.repeat_interleave(2 ** (j - i), 2).repeat_interleave(2 ** (j - i), 3).movedim(1, 3)
        output, tokens = lead.layers[i](tokens)
        torch.testing.assert_close(leading[i].movedim(1, 3), lead.get_submodule(f"norm{i}")(output), atol=1e-4, rtol=0)


def test_activation_checkpointing_leaves_the_gradients_as_they_are():
    gradients = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        backbone = scrambled(DualSwin(width=4, drop_path=0.5, checkpointing=checkpointing, **SWIN)).train()
        sum(maps.square().mean() for maps in backbone(torch.randn(2, 3, 32, 64))[0]).backward()
        gradients.append([parameter.grad for parameter in backbone.parameters()])
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_the_published_schedule():
    steps = (0, 250, 500, 8 * 7330 - 1, 8 * 7330, 11 * 7330)
    factors = [WarmupDecay([8, 11])(step, 7330, 12 * 7330) for step in steps]
    assert factors == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.01])
