"""No step between a forward and its pending backward, also where no saved tensor shows it.

Under autocast backward holds a cast copy of each weight, so the graph itself is asked: a node that is older than a
parameter's last update, and reads that parameter, is stale. It is reported only if backward really runs it.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from ..findings.finding import Finding
from . import internals
from .records import Update, is_ours, record_of, stack_of
from .sites import Stack, locate

_CAST = "ToCopyBackward0"
_VIEWS = {
    "T", "Transpose", "View", "UnsafeView", "ReshapeAlias", "Permute", "Expand", "Squeeze", "Unsqueeze", "Slice",
    "Select", "AsStrided", "Alias", "Split", "SplitWithSizes", "Unbind",
}  # fmt: skip
_BORN = "safetrain_born"

LastUpdate = Callable[[Tensor], Update | None]


def walk(roots: Iterable[Any]) -> set[Node]:
    """Every node under the given tensors or gradient edges."""
    nodes = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
    seen = {node for node in nodes if node is not None}
    frontier = list(seen)
    while frontier:
        for child, _ in frontier.pop().next_functions:
            if child not in seen and child is not None:
                seen.add(child)
                frontier.append(child)
    return seen


def leaves(roots: Iterable[Any]) -> list[Tensor]:
    return [node.variable for node in walk(roots) if hasattr(node, "variable")]


def is_reentrant(nodes: Iterable[Node]) -> bool:
    return any(node.name() == "CheckpointFunctionBackward" for node in nodes)


def date_new_nodes(results: Iterable[Any], known: set[Node]) -> None:
    """An accelerator's backward runs in a thread with its own count, so nodes that it creates would look old."""
    for node in walk(results) - known:
        node.metadata[_BORN] = internals.sequence_number()  # type: ignore[index]


def _is_view(node: Node) -> bool:
    return node.name().partition("Backward")[0] in _VIEWS


def _predates(node: Any, update: Update) -> bool:
    return node._sequence_nr() < update.sequence_number and node.metadata.get(_BORN, -1) < update.sequence_number


def stale_nodes(roots: Iterable[Any], last_update: LastUpdate, newest: Update) -> Iterator[tuple[Node, Update, Tensor]]:
    if newest.thread != threading.get_ident():  # sequence numbers of two threads do not compare
        return
    nodes = walk(roots)
    if not any(node._sequence_nr() < newest.sequence_number for node in nodes):
        return
    for node in nodes:
        # A view or a cast is still the weight; what reads it decides. A clone is a deliberate snapshot.
        if _is_view(node) or node.name() in (_CAST, "CloneBackward0"):
            continue
        for source, _ in node.next_functions:
            readers = [node]
            while source is not None and (source.name() == _CAST or _is_view(source)):
                readers += [source] if source.name() == _CAST else []
                source = source.next_functions[0][0]
            parameter = getattr(source, "variable", None)
            update = None if parameter is None else last_update(parameter)
            if update is not None and any(_predates(reader, update) for reader in readers):
                yield node, update, parameter  # type: ignore[misc]
                break


def stale_recomputation(roots: Iterable[Any], last_update: LastUpdate, newest: Update) -> Update | None:
    """A reentrant checkpoint hides its weights from the graph until it runs its forward again, inside backward."""
    checkpoint = internals.running_node()
    if checkpoint is None or not is_reentrant([checkpoint]) or not _predates(checkpoint, newest):
        return None
    updates = (last_update(leaf) for leaf in leaves(roots))
    return next((update for update in updates if update is not None and _predates(checkpoint, update)), None)


def forward_of(node: Any) -> Stack | None:
    ours = (value for value in internals.packed_values(node) if is_ours(value))
    return next((stack_of(record_of(value)) for value in ours), None)


def stepped_early(
    update: Update, forward: Stack | None, backward: Stack, root: Any, weight: str | None = None
) -> Finding:
    related = [(locate(backward), "this backward belongs to the old weights")]
    saved_by = locate(forward, root) if forward is not None and forward.frames else None
    if saved_by is not None:
        related.insert(0, (saved_by, "this forward uses the weights"))
    notes = [f"the forward that read `{weight}` ran before this step"] if weight else []
    if len(update.stack.frames) > 1 and update.stack.frames[1:] != backward.frames[1:]:  # a helper that both call
        related.append((locate(Stack(update.stack.frames[1:])), "the step is reached from here"))
    return Finding(
        "ST201",
        locate(update.stack),
        "this step changes the weights",
        "choose one order: run every backward before any step; or step first and run the forward again; "
        "or `.detach()` what should not carry gradient across the step. Keep the step outside any autocast region",
        related=related,
        notes=notes,
        saved_by=saved_by,
    )
