"""The wording of findings about overwritten tensors."""

import dis
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from torch import Tensor, nn

from ..findings.finding import Finding, Site
from . import internals
from .records import Record, Write, stack_of
from .sites import BLAMABLE, Stack, locate, locate_construction


def _is_layer(stack: Stack) -> bool:
    return bool(stack.modules) and type(stack.modules[0]).__module__.startswith("torch.nn.")


def _actor(site: Site, stack: Stack, otherwise: str) -> str:
    is_layer = _is_layer(stack)
    if is_layer and site.module != site.module_type:
        return f"`{site.module}` ({site.module_type})"
    return f"`{site.module_type}`" if is_layer else otherwise + (f" in `{site.module}`" if site.module else "")


def _augmented_assignment(stack: Stack) -> str | None:
    """Such as `+=`, if that is what the innermost line is running."""
    for code, offset in stack.frames[:1]:
        for instruction in dis.get_instructions(code):
            if instruction.offset == offset and instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="):
                return instruction.argrepr
    return None


def _blame(write: Write, root: nn.Module | None) -> tuple[Site, str, str]:
    """The line to change, who writes there, and the change to make."""
    site = locate(write.stack, root)
    modules = write.stack.modules
    if modules and isinstance(modules[0], nn.parallel.DistributedDataParallel):
        return (
            site,
            "DDP's buffer broadcast",
            "use a `.clone()` of the buffer in the forward, or run both inputs in one call",
        )
    name = (write.operator or "").partition("::")[2].partition(".")[0]
    symbol = _augmented_assignment(write.stack) if name else None
    actor = _actor(site, write.stack, f"`{symbol or name}`" if name else "this line")
    if _is_layer(write.stack) and getattr(modules[0], "inplace", False):
        return locate_construction(write.stack, site) or site, actor, "build this layer with `inplace=False`"
    if name in ("copy_", "index_put_", "fill_", "zero_") or not name.endswith("_") or "c10d" in str(write.operator):
        return site, actor, "write to a `.clone()` of the tensor, or move the write after backward"
    safe_form = f"x {symbol[:-1]} y" if symbol else f"x.{name[:-1]}(...)"
    return site, actor, f"put the result in a new tensor, as in `x = {safe_form}`"


def _describe(tensor: Tensor) -> tuple[list[int], str]:
    return ([] if tensor.is_nested else list(tensor.shape)), str(tensor.dtype).removeprefix("torch.")


def overwritten(record: Record, current: Tensor, visible: bool, backward: Stack, root: nn.Module | None) -> Finding:
    node = internals.running_node()
    operation = "an operation" if node is None else f"`{node.name().partition('Backward')[0].rpartition('::')[2]}`"
    stack = stack_of(record)
    saved_by = locate(stack, root)
    if any(isinstance(module, nn.Sequential) for module in stack.modules[1:2]):  # one line calls all its layers
        saved_by = locate_construction(stack, saved_by) or saved_by
    saver = _actor(saved_by, stack, operation)
    shape, dtype = _describe(current if record.copy is None else record.copy)
    writes = current._version - record.version if visible else None
    state = f", saved at version {record.version}, now at version {current._version}" if visible else ""
    notes = [f"{dtype} {shape}{state}"]
    if visible:
        where = f"at {Path(locate(backward).file).name}:{locate(backward).line}" if backward.frames else "in backward"
        notes.append(f'plain PyTorch fails {where} with "modified by an inplace operation"')
    else:
        notes.append("plain PyTorch raises nothing here, and computes the gradient from the new values")
    if operation == "`Relu`":
        notes.append("`ReLU(inplace=False)` would not help, because ReLU saves its output either way")

    if record.write is None:
        culprit, label, related = saved_by, f"{saver} saves a tensor that changes before backward reads it", []
        advice = "save a `.clone()` of it; to find the write, run the program under `safetrain check`"
    else:
        culprit, writer, advice = _blame(record.write, root)
        label = f"{writer} overwrites it"
        related = [(saved_by, f"{saver} saves a tensor for backward")]
    return Finding(
        "ST101" if visible else "ST102",
        culprit,
        label,
        advice,
        repaired=record.copy is not None,
        related=related,
        notes=notes,
        saved_by=saved_by,
        shape=shape,
        dtype=dtype,
        writes=writes,
        culprit_known=record.write is not None,
    )


def piece_written(piece: Tensor, write: Write, root: nn.Module | None) -> Finding:
    culprit, writer, advice = _blame(write, root)
    shape, dtype = _describe(piece)
    notes = [f"{dtype} {shape}", 'plain PyTorch fails here with "is a view and is being modified inplace"']
    label = f"{writer} writes to one of several views that one call returned"
    return Finding("ST103", culprit, label, advice, True, notes=notes, saved_by=culprit, shape=shape, dtype=dtype)


def piece_refused(error: RuntimeError) -> Finding:
    """For autograd's own refusal, in a step that was not watched."""
    frames = [(entry.tb_frame.f_code, entry.tb_lasti) for entry in _entries(error.__traceback__)]
    stack = Stack(tuple(frame for frame in reversed(frames) if BLAMABLE[frame[0].co_filename]))
    advice = "put the result in a new tensor: `x = x * y` for `x *= y`"
    notes = ["this step's forward broke off half way, so it cannot be replayed"]
    return Finding("ST103", locate(stack), "autograd refuses a write to a piece here, or before", advice, notes=notes)


def _entries(traceback: TracebackType | None) -> Iterator[TracebackType]:
    while traceback is not None:
        yield traceback
        traceback = traceback.tb_next
