"""Making one process of a program repeatable, and posting the values by which `fix` compares two runs."""

import multiprocessing.util
import os
import random
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..findings.finding import Finding
from ..rules.gradients import parameters_of
from ..rules.internals import EngineCall, is_tracing, outside_compile
from ..rules.patches import Patches
from ..rules.session import Session
from .mailbox import Mailbox

ModuleState = tuple[int, str, dict[str, Any]]
"""Its place in the order of construction, its class, and its `__dict__`."""


def _process() -> str:
    """A name that is the same in every run."""
    return f"{os.environ.get('RANK') or os.environ.get('LOCAL_RANK') or 0}/{multiprocessing.current_process().name}"


def _seed_generators() -> None:
    """Ranks get different seeds, as they would by chance. A program that sets its own seeds overrides these."""
    seed = zlib.crc32(_process().encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    np.random.bit_generator.randbits = random.Random(seed).getrandbits  # type: ignore[attr-defined]  # `default_rng()`


def fingerprint(tensor: Any) -> list[Any] | None:
    """What must match exactly, the type's rounding unit, the norm, and a projection that any change of values moves."""
    if not isinstance(tensor, Tensor) or nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return None
    tensor = getattr(tensor, "_local_tensor", tensor).detach()
    values = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if values.numel() and type(values) is Tensor and not values.untyped_storage().nbytes():  # sharded away
        return None
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    unit = torch.finfo(values.dtype).eps if values.is_floating_point() else torch.finfo(torch.float64).eps
    values = (values.cpu() if values.is_mps else values).double().flatten()
    finite = values.nan_to_num(0, 0, 0)
    chirp = torch.arange(1, len(values) + 1, dtype=torch.float64, device=values.device).square().sin()
    identity = f"{tensor.dtype} {list(tensor.shape)} {int((finite != values).sum())}"
    return [identity, unit, finite.norm().item(), (finite * chirp).sum().item()]


def _leaves_in_order(roots: Sequence[Any]) -> list[Tensor]:
    nodes = [getattr(root, "grad_fn", None) for root in roots]
    seen: dict[Any, None] = {}
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen[node] = None
            nodes += [child for child, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


class Recorder:
    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self._backwards, self._steps, self._saves, self._modules = 0, count(1), count(1), count(1)
        self._living: dict[int, tuple[weakref.ref[nn.Module], ModuleState]] = {}
        self._retired: list[ModuleState] = []
        self._finishes_in: int | None = None

    def start(self, session: Session) -> None:
        _seed_generators()
        Session.observers.append(self)
        session.run_engine = self._run_engine
        patches = Patches()
        patches.wrap(nn.Module, "__init__", self._follow)
        patches.wrap(nn.Module, "__setstate__", self._follow)
        patches.wrap(torch, "save", outside_compile(self._save))

    def _post(self, what: str, tensors: Iterable[Any]) -> None:
        with torch.no_grad():
            if prints := list(map(fingerprint, tensors)):
                self.mailbox.post("values", [_process(), what, prints])

    def _follow(self, original: Callable[..., None], module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """A module's last state is posted when it dies or the process ends, without keeping it alive."""
        original(module, *args, **kwargs)
        if not torch.compiler.is_compiling() and not is_tracing():
            number = next(self._modules)
            entry = (number, type(module).__name__, vars(module))
            self._living[number] = weakref.ref(module, lambda _: self._retired.append(entry)), entry

    def _post_retired(self) -> None:
        while self._retired:
            number, name, state = self._retired.pop()
            if self._living.pop(number, None) is None:
                continue
            held = {**state, **state.get("_parameters", {}), **state.get("_buffers", {})}
            tensors = [value for _, value in sorted(held.items()) if type(value) in (Tensor, nn.Parameter)]
            self._post(f"the final state of module {number} ({name})", tensors)

    def _finish(self) -> None:
        self._retired += [entry for _, entry in self._living.values()]
        self._post_retired()

    def _save(self, original: Callable[..., None], obj: Any, *args: Any, **kwargs: Any) -> None:
        self._post(f"file {next(self._saves)} from `torch.save`", filter(torch.is_tensor, tree_leaves(obj)))
        original(obj, *args, **kwargs)

    def _run_engine(self, call: EngineCall) -> Any:
        result = call()
        if not call.accumulates:
            self._post(f"the result of backward {self._backwards + 1}", result)
        return result

    def on_finding(self, finding: Finding) -> None:
        """The agent posts these."""

    def on_transform(self) -> None:
        pass

    def on_backward(self, roots: Sequence[Any]) -> None:
        if self._finishes_in != os.getpid():  # unlike `atexit`, this also runs in a forked worker
            self._finishes_in = os.getpid()
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)
        self._backwards += 1
        slots = Session.active.ledger.slots()  # type: ignore[union-attr]
        leaves = {id(leaf): leaf for leaf in (*(slot.parameter for slot in slots), *_leaves_in_order(roots))}
        self._post(f"the loss of backward {self._backwards}", roots)
        self._post(f"the gradients of backward {self._backwards}", (leaf.grad for leaf in leaves.values()))
        self._post_retired()

    def on_step(self, optimizer: Any) -> None:
        self._post(f"the weights after step {next(self._steps)}", parameters_of(optimizer))
