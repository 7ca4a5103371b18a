"""From the Python stack to the line that a finding names."""

import ast
import linecache
import os
import sys
import sysconfig
import threading
from dataclasses import replace
from functools import wraps
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ..findings.finding import Site
from .compiler import source_of
from .internals import MODULE_CALL, sequence_number

Frame = tuple[CodeType, int]
"""A code object and the offset of its current instruction: cheap to take, and it keeps no local variable alive."""

_INSTALLED = ("site-packages", "dist-packages")
_PLUMBING = {
    "torch",
    "lightning",
    "lightning_fabric",
    "lightning_utilities",
    "pytorch_lightning",
    "accelerate",
    "numpy",
}
CORE = Path(__file__).parents[1]


class _Blamable(dict[str, bool]):
    """File name to whether a finding may name it: the user's code, a recipe or a library, but no plumbing."""

    def __missing__(self, name: str) -> bool:
        path = Path(name)
        if path.is_relative_to(CORE):
            verdict = path.is_relative_to(CORE / "recipes")
        elif path.is_relative_to(Path(torch.__file__).parent) or name.startswith(("<frozen", "<eval_with_key")):
            verdict = False
        elif installed := [index for index, part in enumerate(path.parts) if part in _INSTALLED]:
            verdict = path.parts[installed[-1] + 1] not in _PLUMBING
        else:
            verdict = not (
                path.is_relative_to(sysconfig.get_path("stdlib")) or path.parent == Path(sysconfig.get_path("scripts"))
            )
        self[name] = verdict
        return verdict


BLAMABLE = _Blamable()


def is_installed(file: str) -> bool:
    return any(part in _INSTALLED for part in Path(file).parts)


class Stack(NamedTuple):
    frames: tuple[Frame, ...]
    """Blamable frames, innermost first."""
    modules: tuple[nn.Module, ...] = ()
    """The modules being called, innermost first, if they were asked for."""


def capture(with_modules: bool = False, start: FrameType | None = None) -> Stack:
    frames, modules = [], []
    frame = start or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if BLAMABLE[code.co_filename]:
            frames.append((code, frame.f_lasti))
        elif with_modules and code is MODULE_CALL:
            modules.append(frame.f_locals["self"])
        elif with_modules and code.co_filename.startswith("<eval_with_key") and (source := source_of(frame)):
            frames += [(source, 0)] * BLAMABLE[source.co_filename]
        frame = frame.f_back  # type: ignore[assignment]
    return Stack(tuple(frames), tuple(modules))


class OperatorStacks:
    """An operator saves up to seven tensors in one call, and one walk of the stack serves them all."""

    def __init__(self) -> None:
        self._latest: tuple[Any, Stack] = None, Stack(())

    def capture(self) -> Stack:
        call = threading.get_ident(), sequence_number(), innermost()
        known, stack = self._latest
        if call != known:
            stack = capture(with_modules=True)
            self._latest = call, stack
        return stack


def innermost() -> Frame | None:
    frame: Any = sys._getframe(1)
    while frame is not None:
        if BLAMABLE[frame.f_code.co_filename]:
            return frame.f_code, frame.f_lasti
        frame = frame.f_back
    return None


def _site_of(frame: Frame) -> Site:
    code, offset = frame
    line, last_line, start, end = next(islice(code.co_positions(), max(offset, 0) // 2, None), (None,) * 4)
    file = code.co_filename if code.co_filename.startswith("<") else os.path.abspath(code.co_filename)  # noqa: PTH100
    span = None if last_line is None or start is None or end is None else (last_line, start, end)
    return Site(file, line or code.co_firstlineno, span)


def _module_path(stack: Stack, root: nn.Module | None) -> str:
    for ancestor in filter(lambda module: module is not None, (root, *reversed(stack.modules))):
        for path, module in ancestor.named_modules():  # type: ignore[union-attr]
            if module is stack.modules[0]:
                return path or type(module).__name__
    raise AssertionError("a module is its own ancestor")


def locate(stack: Stack, root: nn.Module | None = None) -> Site:
    """The innermost line, with the module that was running and, under a library's line, the user's own."""
    if not stack.frames:
        return Site("<unknown>", 0)
    site = _site_of(stack.frames[0])
    if is_installed(site.file):
        own = [frame for frame in stack.frames if not is_installed(frame[0].co_filename)]
        site = replace(site, called_from=_site_of(own[0]) if own else None)
    if stack.modules:
        site = replace(site, module=_module_path(stack, root), module_type=type(stack.modules[0]).__name__)
    return site


_BUILT_AT: WeakKeyDictionary[nn.Module, Frame] = WeakKeyDictionary()


def _note_where_layers_are_built() -> None:
    """Inside `nn.Sequential` every layer is called by one line, so the line to change is the one that built it."""
    original = nn.Module.__init__

    @wraps(original)
    def __init__(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if (
            not torch.compiler.is_compiling()
            and type(self).__module__.startswith("torch.nn.")
            and (frame := innermost())
        ):
            _BUILT_AT[self] = frame

    nn.Module.__init__ = __init__  # type: ignore[method-assign]


_note_where_layers_are_built()


def _search_for_construction(layer: nn.Module, file: str) -> Site | None:
    """For an in-place layer that was copied, or built before this module was imported: the only line that fits."""
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return None
    calls = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[2] == type(layer).__name__
        and any(ast.unparse(argument).startswith(("True", "inplace=")) for argument in (*node.args, *node.keywords))
        and "inplace=False" not in ast.unparse(node)
    ]
    if len(calls) != 1:
        return None
    call: Any = calls[0]
    return Site(file, call.lineno, (call.end_lineno, call.col_offset, call.end_col_offset))


def locate_construction(stack: Stack, call: Site) -> Site | None:
    """The line that built the stack's innermost module, if that is one of torch's layers."""
    if not stack.modules or not type(layer := stack.modules[0]).__module__.startswith("torch.nn."):
        return None
    if layer in _BUILT_AT:
        built = _site_of(_BUILT_AT[layer])
    elif not getattr(layer, "inplace", False) or not (built := _search_for_construction(layer, call.file)):  # type: ignore[assignment]
        return None
    return replace(built, module=call.module, module_type=call.module_type, called_from=call.called_from or call)
