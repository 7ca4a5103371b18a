"""Living with `torch.compile`: correct code stays compiled, and a function that overwrites runs eagerly, watched."""

import re
import sys
from collections.abc import Callable
from functools import cache
from types import CodeType, FrameType
from typing import Any

import torch

from .internals import OVERWRITE_ERROR
from .patches import Patches


def _compile_or_skip(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(graph, *args, **kwargs)
    except torch._dynamo.exc.BackendCompilerFailed as error:
        if OVERWRITE_ERROR not in str(error):
            raise
        raise torch._dynamo.exc.SkipFrame("it overwrites a tensor that its backward needs") from None


def let_faults_run_eagerly(patches: Patches) -> None:
    """The compiler meets the overwrite while it traces, where it can be neither named nor repaired."""
    installed = False

    def install() -> None:
        nonlocal installed
        if not installed:
            from torch._dynamo.output_graph import OutputGraph

            patches.wrap(OutputGraph, "call_user_compiler", _compile_or_skip)
            installed = True

    def compile_(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        install()
        return original(*args, **kwargs)

    if "torch._dynamo" in sys.modules:
        install()
    else:  # importing it takes a second, and reads settings that the program may be about to make
        patches.wrap(torch, "compile", compile_)


@cache
def _code_at(file: str, line: int) -> CodeType:
    return compile("", file, "exec").replace(co_firstlineno=line, co_linetable=b"")


def source_of(frame: FrameType) -> CodeType | None:
    """For a frame of a captured graph that runs as Python: code that stands for the line it was captured from."""
    module: Any = frame.f_locals.get("self")
    if not isinstance(module, torch.fx.GraphModule):
        return None
    index = module._lineno_map.get(frame.f_lineno - frame.f_code.co_firstlineno)
    trace = "" if index is None else list(module.graph.nodes)[index].stack_trace or ""
    places = re.findall(r'File "(.+)", line (\d+)', trace)
    return _code_at(places[-1][0], int(places[-1][1])) if places else None
