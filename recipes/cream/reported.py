"""The search in upstream's order of updates, which safetrain stops."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils import clip_grad_norm_

from .space import Operations

if TYPE_CHECKING:
    from .search import Search


def update_student(task: "Search", loss: Tensor) -> None:
    optimizer, _ = task.optimizer_pair
    optimizer.zero_grad(set_to_none=False)  # the paths of earlier steps go on moving, by momentum and decay
    task.manual_backward(loss)
    optimizer.step()
    task.lr_schedulers().step()  # type: ignore[union-attr]


def update_meta_layer(task: "Search", student: Operations, probe: Tensor, images: Tensor, labels: Tensor) -> None:
    optimizer, meta_optimizer = task.optimizer_pair
    weights = list(task.network.path_parameters(student).values())
    teacher, weight = task.match_teacher(student)
    targets = task.probabilities(probe, teacher)
    with task.network.statistics_kept(student):
        lesson = weight * F.cross_entropy(task.network(probe, student), targets)
    optimizer.zero_grad(set_to_none=False)
    gradients = torch.autograd.grad(lesson, weights, create_graph=True)
    simulated_stem = weights[0] - task.meta_lr * gradients[0]

    _set_clipped(weights, gradients)
    optimizer.step()  # overwrites the weights that the graph of `gradients` still needs
    _set_clipped(weights, [None] * len(weights))

    (slope,) = torch.autograd.grad(task.hard_loss(task.network(images, student), labels), weights[0])
    meta_weights = list(task.network.meta_layer.parameters())
    _set_clipped(meta_weights, torch.autograd.grad(simulated_stem, meta_weights, slope))
    meta_optimizer.step()
    meta_optimizer.zero_grad()


def _set_clipped(parameters: list[Any], gradients: Any) -> None:
    for parameter, gradient in zip(parameters, gradients):
        parameter.grad = None if gradient is None else torch.empty_like(parameter).copy_(gradient.detach())
    clip_grad_norm_(parameters, 1.0)
