"""What the preflight asks of a step besides the rules: a graph, finite numbers, and a gradient for each parameter."""

import inspect
import math
import resource
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..findings.finding import Finding, Site
from ..findings.report import Report
from . import internals
from .gradient_findings import names_of
from .sites import capture, locate


def definition_of(function: Callable[..., Any]) -> Site:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Site("<unknown>", 0) if code is None else Site(code.co_filename, code.co_firstlineno)


def no_graph(step: Site) -> Finding:
    advice = "look for `.detach()`, `.item()`, `torch.no_grad()` or `torch.tensor(loss)` on the way, or frozen weights"
    return Finding("ST601", step, "the loss from here does not depend on any trainable parameter", advice)


def is_finite(tensor: Tensor) -> bool:
    if tensor.dim() == 0 and tensor.is_floating_point():
        return math.isfinite(tensor.item())
    return bool((tensor._values() if tensor.is_sparse else tensor).isfinite().all())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.element_size() > 1 and tensor.numel() > 0


class FirstNonFinite:
    """While entered, notes the first module whose output is not finite."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root
        self.site: Site | None = None
        self._hook: Any = None

    def __enter__(self) -> "FirstNonFinite":
        self._hook = nn.modules.module.register_module_forward_hook(internals.outside_compile(self._look))
        return self

    def __exit__(self, *exception: Any) -> None:
        self._hook.remove()

    def _look(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if self.site is None and not internals.is_tracing():
            outputs = (output,) if type(output) is Tensor else tree_leaves(output)
            tensors = [item for item in outputs if isinstance(item, Tensor) and item.is_floating_point()]
            # Minus infinity is how attention masks and log-probabilities say "never".
            if any(not item.detach().max().item() < math.inf for item in tensors if _is_dense(item)):
                self.site = locate(capture(with_modules=True), self.root)

    def cause(self) -> str | None:
        return (
            None
            if self.site is None
            else f"`{self.site.module}` ({self.site.module_type}) is the first module whose output is not finite"
        )


def not_finite(
    step: Site, first: FirstNonFinite | None, gradients: list[Tensor], root: nn.Module, count: int = 1
) -> Finding:
    """`gradients` lists the parameters whose gradient is not finite, if the loss itself is."""
    what = f"the gradient is not finite for {names_of(gradients, root)}" if gradients else "the loss is not finite"
    notes = [what + (f", {count} steps in a row" if count > 1 else "")]
    cause = first and first.cause()
    if first is not None and not cause:
        notes.append("every module's output is finite")
    advice = "check the inputs, the learning rate, and each `log`, `sqrt`, `pow` and division that can meet a zero"
    return Finding("ST602", (first and first.site) or step, cause or "in this step", advice, notes=notes)


def broken_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    pairs = [(parameter, gradient) for parameter in parameters if (gradient := parameter.grad) is not None]
    dense = [gradient for _, gradient in pairs if not gradient.is_sparse]
    if len(dense) == len(pairs) and nn.utils.get_total_norm(dense).isfinite():  # one pass, and one wait for the device
        return []
    return [parameter for parameter, gradient in pairs if not is_finite(gradient)]


def note_idle_parameters(report: Report, root: nn.Module, reached: set[int], optimized: set[int] | None) -> None:
    trainable = [parameter for parameter in root.parameters() if parameter.requires_grad]
    if idle := [parameter for parameter in trainable if id(parameter) not in reached]:
        report.note(f"trainable, but got no gradient: {names_of(idle, root)}")
    if optimized is not None and (orphans := [parameter for parameter in trainable if id(parameter) not in optimized]):
        report.note(f"trainable, but in no optimizer: {names_of(orphans, root)}")


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextmanager
def stand_ins(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Each parameter keeps its identity and memory, but has a fresh place in autograd.

    So a backward reaches neither its `.grad`, nor its hooks, nor DDP's reducer.
    """
    with ExitStack() as undo:
        for parameter in parameters:
            stand_in = nn.Parameter(parameter.data, parameter.requires_grad)
            internals.swap_contents(parameter, stand_in)
            undo.callback(internals.swap_contents, parameter, stand_in)
        yield
