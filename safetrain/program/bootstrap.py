"""Waiting for the program's own `import torch`, so that what it sets up before that line still counts."""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _AfterTorchImport:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch":
            return None
        sys.meta_path.remove(self)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(0, self)  # a library may only be asking whether torch is installed
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_arm(module: ModuleType) -> None:
            sys.meta_path.remove(self)
            load(module)
            from .agent import arm

            arm()

        spec.loader.exec_module = load_and_arm
        return spec


def arm_after_torch_import() -> None:
    sys.meta_path.insert(0, _AfterTorchImport())
