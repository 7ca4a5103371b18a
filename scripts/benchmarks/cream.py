"""Plain eager steps for Cream, as a baseline for `cream_supernet` and `cream_retrain`."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from safetrain.recipes.cream.network import decay_groups
from safetrain.recipes.cream.search import Search
from timm.optim import RMSpropTF
from torch import Tensor
from torch.nn import functional as F


def plain_step(task: Any, device: torch.device) -> Callable[[Any], None]:
    network = task.network.to(device, memory_format=torch.contiguous_format).train()
    return _search_step(task, network) if isinstance(task, Search) else _retraining_step(network)


def _log(loss: Tensor, logits: Tensor, labels: Tensor) -> list[float]:
    hits = logits.topk(5).indices == labels[:, None]
    return [loss.item(), hits[:, 0].float().mean().item(), hits.any(1).float().mean().item()]


def _retraining_step(network: Any) -> Callable[[Any], None]:
    optimizer = RMSpropTF(decay_groups(network.parameters()), 0.004, eps=1e-3, weight_decay=1e-5, momentum=0.9)
    averaged = copy.deepcopy(network)

    def step(batch: Any) -> None:
        logits = network(batch["images"].contiguous())
        loss = F.cross_entropy(logits, batch["labels"], label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for average, value in zip(averaged.state_dict().values(), network.state_dict().values()):
            average.copy_(average * 0.9999 + 0.0001 * value)
        _log(loss, logits, batch["labels"])

    return step


def _search_step(task: Search, network: Any) -> Callable[[Any], None]:
    """A step with distillation, in which a full board is scored one entry at a time; no meta update.

    Compare it with `task.distillation_epoch=0`, once `task.board_size` steps have filled the board.
    """
    optimizer = torch.optim.SGD(decay_groups(network.parameters()), 0.01, 0.9, weight_decay=1e-4, nesterov=True)
    board: list[tuple[Any, Tensor, Tensor]] = []
    positions = iter(range(2**31))

    def step(batch: Any) -> None:
        images, labels = batch["images"][:-4].contiguous(), batch["labels"][:-4]  # without the held-out images
        student = task.sample_path(0, next(positions))
        matches = [network.meta_layer((network(x, student).softmax(1) - q).flatten()) for _, x, q in board]
        logits = network(images, student)
        loss = F.cross_entropy(logits, labels, label_smoothing=0.1)
        if board:
            best = max(range(len(board)), key=lambda index: matches[index].item())
            with torch.no_grad():
                targets = network(images, board[best][0]).softmax(1)
            weight = matches[best].sigmoid()
            loss = (weight * F.cross_entropy(logits, targets) + (2 - weight) * loss) / 2
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        optimizer.step()
        _log(loss, logits, labels)
        if len(board) < task.board.size:
            board.append((student, images[:4].clone(), logits[:4].detach().softmax(1)))

    return step
