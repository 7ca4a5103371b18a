"""DDP's gradient buckets, which decide the order in which three or more ranks' gradients are added.

DDP lays them out anew after its first backward, so a resumed run's first step would round differently.
"""

from typing import Any

import torch
from lightning import Trainer
from torch.nn.parallel import DistributedDataParallel

from ..rules.session import Session


def _reducer(trainer: Trainer) -> Any:
    model = trainer.strategy.model
    if trainer.world_size < 3 or not isinstance(model, DistributedDataParallel):
        return None
    return None if model.find_unused_parameters or model.static_graph else model.reducer


def bucket_order(trainer: Trainer) -> list[str]:
    """Parameter names as the buckets hold them, or none if that cannot matter. Every rank calls it, after a step."""
    if (reducer := _reducer(trainer)) is None:
        return []
    reducer._rebuild_buckets()  # after the very first step this is still to come
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    return [names[id(item)] for bucket in reducer._get_zeros_like_grad_buckets() for item in bucket.parameters()]


def set_bucket_order(trainer: Trainer, order: list[str]) -> None:
    """Show DDP a backward in which zero gradients arrive in `order`."""
    if not order or (reducer := _reducer(trainer)) is None:
        return
    module = trainer.lightning_module
    reducer.prepare_for_forward()
    reducer.prepare_for_backward([])
    # Autograd runs the newest node first.
    views = [(parameter := module.get_parameter(name)).view_as(parameter) for name in reversed(order)]
    aside = Session(stops=False, on_finding=lambda finding: None)
    aside.rehearses = True  # the guard would rightly report a backward whose gradients are thrown away
    with aside:
        torch.autograd.backward(views, [torch.zeros_like(view) for view in views])
        module.zero_grad()
    reducer._rebuild_buckets()
