"""Every private torch API that the rules use."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._functorch import eager_transforms, predispatch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

sequence_number: Callable[[], int] = _C._autograd._get_sequence_nr
running_node: Callable[[], Node | None] = _C._current_autograd_node
backward_keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
push_saved_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks = _C._autograd._pop_saved_tensors_default_hooks
swap_contents: Callable[[Tensor, Tensor], None] = _C._swap_tensor_impl
without_torch_function = _C.DisableTorchFunction
below_autograd = _C._AutoDispatchBelowAutograd
DATA, GRAD = _C.TensorBase.data, _C.TensorBase.grad

# (owner, attribute) of the one function behind each public call, however the user imported that call.
ENGINE = (torch.autograd, "_engine_run_backward")
CLIP_BY_NORM = (torch.nn.utils.clip_grad, "_clip_grads_with_norm_")
FORBID_SAVED_HOOKS = (_C._autograd, "_saved_tensors_hooks_disable")
ALLOW_SAVED_HOOKS = (_C._autograd, "_saved_tensors_hooks_enable")
OVERWRITE_ERROR = "needed for gradient computation has been modified by an inplace operation"
MODULE_CALL = torch.nn.Module._call_impl.__code__


def optimizer_kernels() -> list[tuple[Any, str]]:
    """(owner, attribute) of the function that does the arithmetic of each of torch's optimizers."""
    names = ("adadelta", "adagrad", "adam", "adamax", "asgd", "nadam", "radam", "rmsprop", "rprop", "sgd")
    return [(sys.modules[f"torch.optim.{name}"], name) for name in names]


def top_saved_hooks() -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(True)


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def is_tracing() -> bool:
    """Whether the tensors at hand belong to `torch.compile` or `torch.func`, not to the program."""
    return _C._are_functorch_transforms_active() or torch._guards.TracingContext.try_get() is not None


def has_plain_memory(tensor: Tensor) -> bool:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ or _C._functorch.is_functorch_wrapped_tensor(
        tensor
    ):
        return False
    return not (tensor.is_nested or tensor.is_meta or tensor.is_quantized or tensor._is_zerotensor())


def outside_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compiler.disable`, but far cheaper to call, and it does not import the compiler."""
    disabled = torch._disable_dynamo(lambda *args, **kwargs: function(*args, **kwargs))

    @never_compiled
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if torch.compiler.is_dynamo_compiling() else function)(*args, **kwargs)

    return call


def never_compiled(function: F) -> F:
    """Keep `torch.compile` out of a hook that C++ calls. Unlike `torch.compiler.disable`, this costs nothing."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_saved_as_input(tensor: Tensor) -> bool:
    """For a pack hook, about a tensor with a history. An output's node is the one that was made last."""
    node: Any = tensor.grad_fn
    return not isinstance(node, BackwardCFunction) and node._sequence_nr() < sequence_number() - 1


def _is_alone(tensor: Tensor) -> bool:
    """Whether nothing else holds its storage. Unlike `untyped_storage()`, asking does not add a holder."""
    return _C._has_storage(tensor) and _C._storage_Use_Count(_C._storage_address(tensor)) == 1


def _storage_objects_count() -> bool:
    probe = torch.empty(1, device="cpu")
    probe.untyped_storage().mark = True  # type: ignore[attr-defined]
    return not _is_alone(probe)


has_untouched_memory: Callable[[Tensor], bool] = _is_alone if _storage_objects_count() else lambda tensor: False
"""True only if no other tensor shares the memory, and no Python object stands for its storage."""


def is_locked_piece(tensor: Tensor) -> bool:
    """Whether autograd refuses writes to this view because `chunk`, `split` or `unbind` made it."""
    autograd = _C._autograd
    return tensor._is_view() and autograd._get_creation_meta(tensor) == autograd.CreationMeta.MULTI_OUTPUT_NODE


def unlock_piece(tensor: Tensor) -> None:
    _C._autograd._set_creation_meta(tensor, _C._autograd.CreationMeta.DEFAULT)


def packed_values(node: Node) -> Iterator[Any]:
    """What the pack hooks returned for the tensors that `node` saved."""
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            try:
                saved = getattr(node, name)
            except RuntimeError:  # already freed
                continue
            yield from (item.data for item in (saved if isinstance(saved, tuple) else [saved]))


def collectives_so_far(group: Any = None) -> int:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    group = group or torch.distributed.group.WORLD
    return group._get_sequence_number_for_group()


class EngineCall(NamedTuple):
    """One `backward` or `autograd.grad`, ready to run."""

    engine: Callable[..., Any]
    roots: tuple[Any, ...]
    seeds: tuple[Tensor | None, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    allow_unused: bool | None = None
    options: dict[str, Any] = {}

    @property
    def accumulates(self) -> bool:
        return self.options["accumulate_grad"]

    def __call__(self) -> Any:
        positional = () if self.allow_unused is None else (self.allow_unused,)
        return self.engine(*self[1:6], *positional, **self.options)


class Operator(NamedTuple):
    name: str
    written: tuple[int | str, ...]
    """Positions, or keywords, of the arguments that the operator writes."""
    tensors: tuple[int, ...]
    """Positions of the other tensor arguments, where a Python number may arrive."""


SPLITS = ("aten::split.Tensor", "aten::split_with_sizes", "aten::unbind.int", "aten::unsafe_split.Tensor")


@cache
def writing_operators() -> list[Operator]:
    """Each primitive operator that writes to an argument. Composite ones reach these."""
    operators = []
    for name in _C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or name == "aten::detach_":
            continue
        schema = _C._get_schema(*name.partition(".")[::2])
        if not schema.is_mutable or not _C._dispatch_has_kernel_for_dispatch_key(name, "Autograd"):
            continue
        written, tensors = [], []
        for position, argument in enumerate(schema.arguments):
            if argument.is_write:
                written.append(argument.name if argument.kwarg_only else position)
            elif not argument.kwarg_only and isinstance(argument.type, _C.TensorType):
                tensors.append(position)
        operators.append(Operator(name, tuple(written), tuple(tensors)))
    return operators


def writing_collectives() -> list[tuple[Any, str]]:
    """(owner, attribute) of each collective that writes to its second argument."""
    if not torch.distributed.is_available():
        return []
    group = torch.distributed.ProcessGroup
    words = ("allreduce", "broadcast", "reduce", "recv", "allgather", "all_gather", "alltoall", "all_to_all", "scatter")
    methods = [(group, name) for name in vars(group) if name.lstrip("_").startswith(words)]
    return [*methods, (torch.distributed, "_broadcast_coalesced")]


def takes_numbers(operator: Operator) -> bool:
    """Whether a Python number can be passed to it for a tensor, as in `x *= 2`."""
    return bool(operator.tensors) and _C._should_allow_numbers_as_tensors(_split_name(operator)[0])


def _split_name(operator: Operator) -> tuple[str, str]:
    name, _, overload = operator.name.removeprefix("aten::").partition(".")
    return name, overload or "default"


def transform_boundaries(direction: str) -> list[tuple[Any, str]]:
    """(owner, attribute) of what `torch.func` calls to `increment` or `decrement` its depth of differentiation."""
    functions = [getattr(_C._functorch, f"_{kind}_{direction}_nesting") for kind in ("grad", "jvp")]
    owners = (_C._functorch, eager_transforms, predispatch)
    return [
        (owner, name)
        for owner in owners
        for name, value in vars(owner).items()
        if any(value is item for item in functions)
    ]


def autograd_keys() -> list[str]:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return ["AutogradCPU", *([f"Autograd{accelerator.type.upper()}"] if accelerator else [])]


def current_kernel(name: str, key: str) -> Callable[..., Any]:
    """Called with the dispatch key set and then the operator's arguments."""
    return _C._dispatch_get_computed_kernel_for_dispatch_key(name, getattr(_C.DispatchKey, key)).call_boxed


def hold_kernels(places: list[tuple[str, str, Any]]) -> list[Any]:
    """Handles that keep the present kernel of each (operator, key) in memory after it is withdrawn."""
    return [current_kernel(name, key) for name, key, _ in places]


def kernel_for_numbers(operator: Operator) -> Callable[..., Any]:
    """Autograd's own kernel, for where a Python number stands for a tensor, which `current_kernel` refuses."""
    name, overload = _split_name(operator)
    converts = not takes_numbers(operator)
    dtypes = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
    found: list[Callable[..., Any]] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        if converts:
            args = tuple(
                torch.tensor(value, dtype=dtypes[type(value)])
                if position in operator.tensors and type(value) in dtypes
                else value
                for position, value in enumerate(args)
            )
        if not found:
            # Our kernels stand under each backend's key, so the alias key still leads to autograd's own.
            found.append(partial(getattr(getattr(torch.ops.aten, name), overload)._op_dk, _C.DispatchKey.Autograd))
        with without_torch_function():
            return found[0](*args, **kwargs)

    return call


def unregister(library: torch.library.Library) -> None:
    library._destroy()
    # The compiler's dispatcher would go on calling the withdrawn kernels' keys, and get no derivative from them.
    for operator in torch._ops.get_cached_ops():
        operator._dispatch_cache.clear()
