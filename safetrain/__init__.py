"""Right gradients or a stop. Names load on first use, so that this import loads neither torch nor Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "Finding": "findings.finding",
    "InputError": "errors",
    "Phase": "training.phase",
    "Report": "findings.report",
    "SafeTrainError": "errors",
    "SafeTrainMixin": "training.mixin",
    "Task": "training.task",
    "guard": "rules.doors",
    "preflight": "rules.doors",
}

if TYPE_CHECKING:
    from .errors import InputError as InputError
    from .errors import SafeTrainError as SafeTrainError
    from .findings.finding import Finding as Finding
    from .findings.report import Report as Report
    from .rules.doors import guard as guard
    from .rules.doors import preflight as preflight
    from .training.mixin import SafeTrainMixin as SafeTrainMixin
    from .training.phase import Phase as Phase
    from .training.task import Task as Task

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'safetrain' has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
