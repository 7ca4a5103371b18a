"""Baselines for the lane recipes: a plain training step, and the lane F1 on full canvases."""

from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from safetrain.recipes.culane.lanes import Lane
from safetrain.recipes.culane.metric import LaneF1
from safetrain.recipes.culane.passing import RESA, SCNN
from scipy.interpolate import CubicSpline
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn
from torch.nn import functional as F

Frames = list[list[Lane]]


def plain_resa(block: RESA, y: Tensor) -> Tensor:
    """Shifts by indexing."""
    for convs, axis, sign in (block.conv_d, 2, 1), (block.conv_u, 2, -1), (block.conv_r, 3, 1), (block.conv_l, 3, -1):
        size = y.shape[axis]
        for step, conv in enumerate(convs):
            index = (torch.arange(size) + sign * (size // 2 ** (len(convs) - step))) % size
            y = y + block.alpha * F.relu(conv(y[:, :, index] if axis == 2 else y[:, :, :, index]))
    return y


def plain_scnn(block: SCNN, y: Tensor) -> Tensor:
    """Four passes, each of which slices the map and concatenates the new slices."""
    for conv, axis, onward in (block.conv_d, 2, 1), (block.conv_u, 2, 0), (block.conv_r, 3, 1), (block.conv_l, 3, 0):
        size = y.shape[axis]
        slices = [y.narrow(axis, 0 if onward else size - 1, 1)]
        for index in range(1, size) if onward else range(size - 2, 0, -1):
            slices.append(y.narrow(axis, index, 1) + F.relu(conv(slices[-1])))
        y = torch.cat(slices if onward else [y.narrow(axis, 0, 1), *reversed(slices)], axis)
    return y


def plain_step(task: Any, device: torch.device) -> Callable[[dict[str, Tensor]], None]:
    """One step of an eager loop. On a GPU, SCNN runs in float16 and RESA in float32, as published."""
    network = task.network.to(device, memory_format=torch.contiguous_format).train()
    is_scnn = hasattr(network, "scnn_layer")
    block, passing = (network.scnn_layer, plain_scnn) if is_scnn else (network.spatial_conv, plain_resa)
    block.forward = lambda features: passing(block, features)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.08 if is_scnn else 0.06, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 500, 1.0))
    half = is_scnn and device.type == "cuda"
    scaler = torch.amp.GradScaler(device.type, enabled=half)
    segmentation = nn.CrossEntropyLoss(torch.tensor([0.4, 1, 1, 1, 1], device=device), ignore_index=255)
    log: list[list[float]] = []

    def step(batch: dict[str, Tensor]) -> None:
        images, masks = batch["images"].to(device).contiguous(), batch["masks"].to(device).long()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16, enabled=half):
            logits, existence = network(images)
            logits = F.interpolate(logits, masks.shape[1:], mode="bilinear", align_corners=True)
            pixels = segmentation(logits, masks)
            flags = F.binary_cross_entropy_with_logits(existence, batch["existence"].to(device))
            loss = pixels + 0.1 * flags
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        log.append([term.item() for term in (loss, pixels, flags)])

    return step


def plain_canvas(lane: Lane) -> np.ndarray:
    """The official evaluator's drawing of a lane, from SciPy's spline, on a whole frame."""
    points = lane.astype(np.float32).astype(np.float64)
    if len(points) > 2:
        knots = np.r_[0, np.hypot(*np.diff(points, axis=0).T).cumsum()]
        samples = np.interp(np.arange(50 * len(knots) - 49) / 50, np.arange(len(knots)), knots)
        points = CubicSpline(knots, points, bc_type="natural")(samples)
    canvas = np.zeros((590, 1640), np.uint8)
    return cv2.polylines(canvas, [np.rint(points.astype(np.float32)).astype(np.int32)], False, 1, 30) > 0


def plain_ious(truth: Sequence[Lane], predicted: Sequence[Lane]) -> np.ndarray:
    """Each lane is drawn once, where the official evaluator draws it again for each pair."""
    true_canvases, canvases = list(map(plain_canvas, truth)), list(map(plain_canvas, predicted))
    ious = [(true & canvas).sum() / max((true | canvas).sum(), 1) for true in true_canvases for canvas in canvases]
    return np.reshape(ious, (len(truth), len(predicted)))


def generated_frames(count: int, seed: int = 0) -> tuple[Frames, Frames]:
    """Predictions on the decoder's rows, and truth on CULane's. A tenth of the frames are crossroads."""
    rng = np.random.default_rng(seed)
    predicted: Frames = [[] for _ in range(count)]
    truth: Frames = [[] for _ in range(count)]
    for ours, true in zip(predicted, truth):
        centre, bend, spacing = rng.normal(820, 40), rng.normal(0, 60), rng.uniform(500, 900)
        crossroad = rng.random() < 0.1
        for side in (-1.5, -0.5, 0.5, 1.5):
            if abs(side) > 1 and rng.random() < 0.3:
                continue
            curve = np.polynomial.Polynomial([centre + bend, side * spacing - 2 * bend, bend], (250, 590), (0, 1))
            ys = np.arange(590, 280, -10)
            if not crossroad:
                true.append(np.c_[curve(ys) + rng.normal(0, 0.3, len(ys)), ys][abs(curve(ys) - 820) < 860])
            ys = np.arange(589, rng.uniform(270, 330), -20)
            xs = np.floor(curve(ys) + rng.normal(0, 12) + rng.normal(0, 2, len(ys)))
            if rng.random() < (0.15 if crossroad else 0.95):
                ours.append(np.c_[xs, ys][(xs > 0) & (xs < 1640)])
    return predicted, truth


def metric_pair(frames: int = 100) -> tuple[Callable[[], object], Callable[[], object]]:
    """Ours and the plain method. Each returns the same frames' F1, precision and recall."""
    predicted, truth = generated_frames(frames)

    def ours() -> object:
        metric = LaneF1()
        metric.update(predicted, truth)
        return {name: float(value) for name, value in metric.compute().items()}

    def plain() -> object:
        hits = 0
        for ious in map(plain_ious, truth, predicted):
            hits += int((ious[linear_sum_assignment(ious, maximize=True)] > 0.5).sum())
        claimed, real = sum(map(len, predicted)), sum(map(len, truth))
        return {"f1": 200 * hits / (claimed + real), "precision": 100 * hits / claimed, "recall": 100 * hits / real}

    return ours, plain
