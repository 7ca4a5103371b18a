"""What each rank knows and Lightning does not save: its generators, running metrics and drifting buffers."""

import random
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from lightning import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric, _Sync
from lightning.pytorch.utilities import move_data_to_device
from torch.nn.parallel import DistributedDataParallel
from torchmetrics import Metric


def seed_rank(seed: int, rank: int, step: int = 0) -> None:
    """Give each generator a stream that no other rank, and no run with a neighbouring seed, has."""
    for_python, for_numpy, for_torch = map(int, np.random.SeedSequence([seed, rank, step]).generate_state(3))
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.manual_seed(for_torch)


def generator_states(device: torch.device, private: Sequence[torch.Generator] = ()) -> dict[str, Any]:
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    states = {
        "python": (version, torch.tensor(words), gauss),
        "numpy": (kind, torch.from_numpy(np.array(keys, dtype=np.int64)), *rest),
        "torch": torch.get_rng_state(),
        "private": [generator.get_state() for generator in private],
    }
    if device.type != "cpu":
        states[device.type] = torch.get_device_module(device).get_rng_state(device)
    return states


def set_generator_states(states: dict[str, Any], device: torch.device, private: Sequence[torch.Generator] = ()) -> None:
    version, words, gauss = states["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, keys, *rest = states["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(states["torch"])
    for generator, state in zip(private, states["private"]):
        generator.set_state(state)
    if device.type in states:
        torch.get_device_module(device).set_rng_state(states[device.type], device)


def _metric_state(metric: Metric) -> dict[str, Any]:
    return {**metric.metric_state, "_update_count": metric.update_count}


def _set_metric_state(metric: Metric, state: dict[str, Any], device: torch.device) -> None:
    for name, value in move_data_to_device(state, device).items():
        setattr(metric, name, value)


def _logged_state(result: _ResultMetric) -> dict[str, Any]:
    """The running value of one `self.log(..., on_epoch=True)`."""
    meta = result.meta
    options = {field.name: getattr(meta, field.name) for field in fields(meta) if field.name != "_sync"}
    return {
        "options": {**options, "reduce_fx": meta.reduce_fx.__name__},
        "sync": {"_should": meta.sync.should, "rank_zero_only": meta.sync.rank_zero_only},
        "is_tensor": result.is_tensor,
        "state": _metric_state(result),
    }


def _logged_result(trainer: Trainer, saved: dict[str, Any]) -> _ResultMetric:
    meta = _Metadata(**saved["options"])
    meta.sync = _Sync(fn=trainer.strategy.reduce, **saved["sync"])
    result = _ResultMetric(meta, saved["is_tensor"])
    _set_metric_state(result, saved["state"], trainer.strategy.root_device)
    if not result.is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
    return result


def running_state(trainer: Trainer) -> dict[str, Any]:
    module = trainer.lightning_module
    # DDP overwrites the other ranks' buffers with those of rank 0 before a forward, but not under manual optimization.
    wrapper = trainer.strategy.model
    own_buffers = isinstance(wrapper, DistributedDataParallel) and not wrapper.will_sync_module_buffers()
    state = {
        "own_buffers": own_buffers,
        "buffers": dict(module.named_buffers()) if own_buffers and not trainer.is_global_zero else {},
        "metrics": {name: _metric_state(part) for name, part in module.named_modules() if isinstance(part, Metric)},
        "logged": {
            key: _logged_state(result)
            for key, result in trainer.fit_loop.epoch_loop._results.valid_items()
            if result.meta.on_epoch and result.meta.sync.group is None
        },
        "callback_metrics": dict(trainer._logger_connector._callback_metrics),
    }
    return move_data_to_device(state, torch.device("cpu"))


def set_running_state(trainer: Trainer, state: dict[str, Any]) -> None:
    module, device = trainer.lightning_module, trainer.strategy.root_device
    if isinstance(trainer.strategy.model, DistributedDataParallel):
        trainer.strategy.model.require_forward_param_sync = not state["own_buffers"]
    for name, value in state["buffers"].items():
        module.get_buffer(name).copy_(value)
    for name, part in module.named_modules():
        if isinstance(part, Metric) and name in state["metrics"]:
            _set_metric_state(part, state["metrics"][name], device)
    for key, saved in state["logged"].items():
        trainer.fit_loop.epoch_loop._results[key] = _logged_result(trainer, saved)
    trainer._logger_connector._callback_metrics.update(move_data_to_device(state["callback_metrics"], device))
