"""Exporting a task's network with a free batch size."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ..errors import InputError
from .task import Task

SUFFIXES = {"onnx": ".onnx", "torch": ".pt2"}


def export(task: Task, data: Any, folder: Path, formats: list[str] | None) -> list[Path]:
    """With no formats named: `torch.export`, and ONNX too if its packages are installed."""
    has_onnx = find_spec("onnxscript") is not None
    formats = formats or (["torch", "onnx"] if has_onnx else ["torch"])
    if "onnx" in formats and not has_onnx:
        raise InputError("ONNX export needs safetrain's `export` extra: pip install onnx onnxscript")
    network = task.exported().to(memory_format=torch.contiguous_format).eval()
    inputs = task.example_inputs(data)
    program = torch.export.export(network, inputs, dynamic_shapes=[{0: torch.export.Dim.AUTO} for _ in inputs])
    paths = {name: folder / f"model{SUFFIXES[name]}" for name in formats}
    if "torch" in paths:
        torch.export.save(program, paths["torch"])
    if "onnx" in paths:
        torch.onnx.export(program, f=paths["onnx"], external_data=False, verbose=False)
    return list(paths.values())
