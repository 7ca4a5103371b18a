"""On the PYTHONPATH of a guarded program, so that every Python process that it starts is guarded too."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path


def _run_the_shadowed_sitecustomize() -> None:
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_shadowed_sitecustomize()
if importlib.util.find_spec("safetrain") is not None:  # a child may be another environment's Python
    from safetrain.program import overlay
    from safetrain.program.bootstrap import arm_after_torch_import

    overlay.install()
    arm_after_torch_import()
