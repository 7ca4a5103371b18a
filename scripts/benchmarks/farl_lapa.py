"""FaRL's training step as a plain eager loop."""

from collections.abc import Callable
from typing import Any

import torch
from safetrain.recipes.farl_lapa.head import resize
from safetrain.recipes.farl_lapa.task import FaceParsing
from torch import Tensor
from torch.nn import functional as F


def plain_step(task: FaceParsing, device: torch.device) -> Callable[[dict[str, Any]], None]:
    assert task.averaged is not None and task.average_decay is not None
    network = task.network.to(device, memory_format=torch.contiguous_format).train()  # type: ignore[call-overload]
    averaged = task.averaged.to(device, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    decay = task.average_decay
    optimizer = torch.optim.AdamW(task.parameter_groups(), lr=1e-3, weight_decay=1e-5)

    def concatenate_and_convolve(levels: list[Tensor]) -> Tensor:
        resized = [resize(level, levels[0].shape[2:]) for level in levels[1:]]
        return network.head.fpn_bottleneck(torch.cat([levels[0], *resized], dim=1))

    network.head.merge = concatenate_and_convolve

    def step(batch: dict[str, Any]) -> None:
        images = batch["images"].to(device).permute(0, 3, 1, 2).contiguous()
        logits = network(images)
        loss = F.cross_entropy(logits, batch["warped_labels"].to(device).long())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for average, value in zip(averaged.state_dict().values(), network.state_dict().values()):
            average.copy_(decay * average + (1 - decay) * value if value.is_floating_point() else value)
        loss.item()

    return step
