"""Putting an object back as it was, in place, so that every reference to its parts stays good."""

import random
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

_LEFT_ALONE = (
    *(int, float, str, bytes),
    type,
    ModuleType,
    FunctionType,
    MethodType,
    DataLoader,
    Dataset,
    nn.UninitializedParameter,
    nn.UninitializedBuffer,
)
_FOREIGN_PACKAGES = (
    "logging",
    "threading",
    "lightning.",
    "omegaconf",
    "torch._dynamo",
    "torch.distributed",
    "safetrain.rules",
)
_TABLES = (dict, set)
_MAX_OBJECT_DEPTH = 4


class Generators:
    """The global random generators of Python, NumPy and torch."""

    def __init__(self, device: torch.device) -> None:
        self._python, self._numpy, self._torch = (
            random.getstate(),
            np.random.get_state(legacy=False),
            torch.get_rng_state(),
        )
        self._device = device
        self._on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        if self._on_device is not None:
            torch.get_device_module(self._device).set_rng_state(self._on_device, self._device)


def _refill(container: Any, content: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(content)


def _restore_tensor(tensor: Tensor, memory: Tensor, values: Tensor) -> None:
    memory.copy_(values)  # `memory` has a version of its own, so no live graph takes this for an overwrite
    if not tensor.is_set_to(memory) and memory.numel():
        tensor.data = memory


class Snapshot:
    """Covers tensors, arrays, private generators, containers and the attributes of modules and plain objects.

    With `weights` false, parameters' values are left out; so is whatever is in `skip`.
    """

    def __init__(
        self, roots: Iterable[Any], device: torch.device, *, weights: bool = True, skip: Iterable[Any] = ()
    ) -> None:
        self._weights = weights
        self._seen: dict[int, Any] = {id(value): value for value in skip}
        self._undo: list[Callable[[], Any]] = [Generators(device).restore]
        self._empty: list[Any] = []
        # A model has thousands of these, and an undo function for each would keep the garbage collector busy.
        self._containers: list[Any] = []
        self._contents: list[Any] = []
        self._trainable: list[Tensor] = []
        self._frozen: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._memories: list[Tensor] = []
        self._values: list[Tensor] = []
        for root in roots:
            self._take(root, 0)
        self._seen.clear()

    def restore(self) -> None:
        for container in filter(None, self._empty):
            container.clear()
        for container, content in zip(self._containers, self._contents):
            _refill(container, content)
        for parameter in self._trainable:
            parameter.requires_grad_(True)
        for parameter in self._frozen:
            parameter.requires_grad_(False)
        with torch.no_grad():
            for tensor, memory, values in zip(self._tensors, self._memories, self._values):
                _restore_tensor(tensor, memory, values)
        for undo in self._undo:
            undo()

    def _keep(self, container: Any, content: Any) -> None:
        self._containers.append(container)
        self._contents.append(content)

    def _take(self, value: Any, depth: int) -> None:
        if isinstance(value, _TABLES) and not value:  # a module has a dozen, for its hooks
            self._empty.append(value)
            return
        if value is None or isinstance(value, _LEFT_ALONE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        children: Iterable[Any] = ()
        if isinstance(value, Tensor):
            if isinstance(value, nn.Parameter):
                (self._trainable if value.requires_grad else self._frozen).append(value)
            frozen = value.is_inference() and not torch.is_inference_mode_enabled()
            plain = value.layout == torch.strided and not (
                frozen or value.is_nested or value.is_meta or 0 in value.stride()
            )
            if plain and value.is_leaf and (self._weights or not isinstance(value, nn.Parameter)):
                self._tensors.append(value)
                self._memories.append(memory := value.data)
                self._values.append(memory.clone())
        elif isinstance(value, np.ndarray):
            if value.flags.writeable and not isinstance(value, np.memmap):
                self._undo.append(partial(np.copyto, value, value.copy()))
        elif isinstance(value, torch.Generator):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, random.Random):
            self._undo.append(partial(value.setstate, value.getstate()))
        elif isinstance(value, np.random.RandomState):
            self._undo.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, np.random.Generator):
            self._undo.append(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif isinstance(value, dict):
            self._keep(value, dict(value))
            children = list(value.values())
        elif isinstance(value, list | set | deque):
            children = list(value)
            self._keep(value, children)
        elif isinstance(value, tuple):
            children = value
        elif isinstance(value, nn.Module):
            self._take(vars(value), 0)
        elif (
            hasattr(value, "__dict__")
            and depth < _MAX_OBJECT_DEPTH
            and not type(value).__module__.startswith(_FOREIGN_PACKAGES)
        ):
            self._take(vars(value), depth + 1)
        for child in children:
            self._take(child, depth)
