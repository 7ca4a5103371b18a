"""Watching only the modules whose saved tensors are known to be overwritten."""

from typing import Any

from torch import nn

from .internals import outside_compile
from .patches import Patches
from .watch import Watch


class SaverWatch:
    """Outside those modules autograd checks versions itself, so a fault that is new is still an error."""

    def __init__(self, watch: Watch, root: nn.Module, savers: frozenset[nn.Module | None]) -> None:
        self._watch, self.savers, self._depth = watch, savers, 0
        # A faulty line in a class of the user's is faulty in each instance, also in those that have not run yet.
        kinds = {type(saver) for saver in savers if not type(saver).__module__.startswith("torch.nn.")}
        self._modules = [module for module in root.modules() if module in savers or type(module) in kinds]
        self.is_complete = bool(savers) and savers <= set(self._modules)
        self._enter, self._exit = outside_compile(self._count_in), outside_compile(self._count_out)

    def install(self, patches: Patches) -> None:
        """For one step only, since a module with these hooks can be neither copied nor pickled."""
        for module in self._modules:
            patches.callback(module.register_forward_pre_hook(self._enter, prepend=True).remove)
            patches.callback(module.register_forward_hook(self._exit, always_call=True).remove)

    def _count_in(self, *_: Any) -> None:
        self._depth += 1
        self._watch.switch(self._watch.is_installed)  # not during a replay, which has a session of its own

    def _count_out(self, *_: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self._watch.switch(False)
