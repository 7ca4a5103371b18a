"""Switching the watch over saved tensors on and off, and living with other users of autograd's hooks."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import graph
from torch.autograd.function import BackwardCFunction

from . import contexts, internals
from .compiler import let_faults_run_eagerly
from .patches import Patches
from .preserver import Preserver
from .records import HookScope
from .saved import SavedTensors
from .sites import capture
from .writes import interceptor


class Watch:
    def __init__(self, saved: SavedTensors) -> None:
        self.saved, self._preserver = saved, Preserver(saved)
        self.on = self.is_installed = False
        self.foreign_hooks_seen = False
        """Autograd checks no versions under anyone's hooks, so writes stay intercepted from then on."""
        self.other_threads_build_graphs = False
        self.operators: frozenset[str] | None = None
        """The only operators whose writes are intercepted; None for all."""
        self._interception: Patches | None = None
        self._scopes = threading.local()

    def install(self, patches: Patches) -> None:
        patches.wrap(graph.saved_tensors_hooks, "__enter__", self._enter_foreign_hooks)
        patches.wrap(graph.saved_tensors_hooks, "__exit__", self._exit_foreign_hooks)
        patches.wrap(*internals.FORBID_SAVED_HOOKS, self._step_aside)
        patches.wrap(*internals.ALLOW_SAVED_HOOKS, self._step_back)
        let_faults_run_eagerly(patches)
        patches.wrap(threading.Thread, "_bootstrap_inner", self._run_thread)
        patches.set(self, "is_installed", True)
        patches.callback(self._stop_intercepting)
        patches.callback(self.switch, False)

    def switch(self, on: bool) -> None:
        if on == self.on:
            return
        self.on = on
        if on:
            self._intercept()
            outer = internals.top_saved_hooks()
            own = (self.saved.pack, self.saved.unpack)
            internals.push_saved_hooks(*(own if outer is None else self.saved.compose(*outer, HookScope(False))))
            return
        internals.pop_saved_hooks()
        self.saved.hunt.stop()

    @property
    def _kernels_are_shared(self) -> bool:
        return self._interception is not None and interceptor().other_threads_write

    def narrow(self, operators: frozenset[str] | None) -> None:
        if self._kernels_are_shared:
            operators = None
        if operators != self.operators:
            self.operators = operators
            self._stop_intercepting()

    def rest(self) -> None:
        """Give up the cost on writes too. A watched graph that outlives this is still checked by version."""
        self.switch(False)
        if not (self.foreign_hooks_seen or self._kernels_are_shared):
            self._stop_intercepting()

    def _intercept(self) -> None:
        if self._interception is None:
            self._interception = patches = Patches()
            interceptor().install(self._preserver, patches, self.operators)
            patches.wrap(Tensor, "numpy", self._to_numpy)
            patches.set(nn.Parameter, "data", property(internals.DATA.__get__, self._set_data))
            patches.wrap(BackwardCFunction, "__setattr__", self._set_on_context)

    @internals.never_compiled
    def _set_on_context(self, original: Callable[..., None], context: Any, name: str, value: Any) -> None:
        original(context, name, value)
        if isinstance(value, Tensor):
            contexts.note(context, name, value, capture(with_modules=self.saved.auditing))

    @internals.never_compiled
    def _set_data(self, parameter: Tensor, memory: Tensor) -> None:
        if isinstance(memory, Tensor) and not nn.parameter.is_lazy(parameter):
            self._preserver.before_rebind(parameter, memory)
        internals.DATA.__set__(parameter, memory)

    def _stop_intercepting(self) -> None:
        if self._interception is not None:
            self._interception.close()
            self._interception = None

    @internals.never_compiled
    def _to_numpy(self, original: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        array = original(tensor, *args, **kwargs)
        if tensor.is_cpu:
            self._preserver.expose(tensor)
        return array

    def _enter_foreign_hooks(self, original: Callable[..., Any], hooks: Any) -> Any:
        result = original(hooks)
        scope = HookScope(recomputes=type(hooks).__name__ == "_checkpoint_hook")
        self._scopes.__dict__.setdefault("open", []).append(scope)
        pair = internals.top_saved_hooks()
        # Graph modules are hooks for the compiler to inline, and must reach it as they are.
        if pair is not None and not internals.is_tracing() and not isinstance(pair[0], torch.fx.GraphModule):
            self.foreign_hooks_seen = True
            self.narrow(None)
            self._intercept()
            internals.pop_saved_hooks()
            internals.push_saved_hooks(*self.saved.compose(*pair, scope))
        return result

    def _exit_foreign_hooks(self, original: Callable[..., Any], hooks: Any, *exception: Any) -> Any:
        if scopes := self._scopes.__dict__.get("open"):
            scopes.pop().open = False
        return original(hooks, *exception)

    def _step_aside(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """`torch.func` refuses to run under hooks. Inside it, autograd's own version check holds."""
        pair = internals.top_saved_hooks()
        if pair is not None and pair[1] == self.saved.unpack:
            internals.pop_saved_hooks()
            self._scopes.set_aside = pair
        original(*args, **kwargs)

    def _step_back(self, original: Callable[[], None]) -> None:
        original()
        if pair := self._scopes.__dict__.pop("set_aside", None):
            internals.push_saved_hooks(*pair)

    def _run_thread(self, original: Callable[..., None], thread: threading.Thread) -> None:
        """Hooks are per thread. One that saves tensors is watched for good, since nobody can switch it later."""

        def pack(tensor: Tensor) -> Any:
            self.other_threads_build_graphs = True
            return self.saved.pack_in_full(tensor)

        internals.push_saved_hooks(internals.never_compiled(pack), self.saved.unpack)
        try:
            original(thread)
        finally:
            internals.pop_saved_hooks()
