"""Checks each `_target_`'s keys and values against its signature, and then builds it."""

import inspect
import sys
import types
import typing
from collections.abc import Sequence
from typing import Any, Literal

from hydra.errors import InstantiationException
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf

from ..errors import InputError, nearest

TOP_LEVEL = {
    "seed": int,
    "demo": bool,
    "as_reported": bool,
    "output_dir": str | None,
    "name": str,
    "checkpoint_minutes": float,
}
HYDRA_KEYS = {"_target_", "_partial_", "_args_", "_convert_", "_recursive_"}


def _fits(value: Any, hint: Any) -> bool:
    """False only where a plain value cannot be of the hinted type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(value, dict):
        return hint not in (bool, int, float, str)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, tuple, Sequence):
        return isinstance(value, list) and all(any(_fits(item, kind) for kind in arguments or [Any]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    if hint is Any or not isinstance(origin or hint, type):
        return hint is not Ellipsis
    return isinstance(value, origin or hint)


def _check_value(key: str, value: Any, hint: Any) -> None:
    if _fits(value, hint):
        return
    words = [word for option in (hint, *typing.get_args(hint)) for word in typing.get_args(option)]
    words = [word for word in words if isinstance(word, str)]
    if words:
        words += ["true", "false"] * (bool in typing.get_args(hint))
        raise InputError(f"`{key}` cannot be `{value}`; {nearest(str(value), words)}")
    raise InputError(f"`{key}` cannot be `{value}`; it takes {inspect.formatannotation(hint)}")


def _keywords(target: Any) -> tuple[dict[str, Any], bool]:
    """Each keyword with its type, following `**kwargs` up the base classes; and whether others may be accepted."""
    chain = (
        [vars(cls)["__init__"] for cls in target.__mro__ if "__init__" in vars(cls)] if inspect.isclass(target) else []
    )
    hints: dict[str, Any] = {}
    for function in chain[:-1] or [target]:
        try:
            parameters = inspect.signature(function).parameters.values()
        except ValueError:  # a builtin
            return hints, True
        named = [item for item in parameters if item.kind in (item.POSITIONAL_OR_KEYWORD, item.KEYWORD_ONLY)]
        if hints and not named[1:]:  # nothing up the chain says what the remaining keywords are for
            return hints, True
        for item in named:
            untyped = item.annotation is item.empty or isinstance(item.annotation, str)
            hint = item.annotation
            if untyped:
                hint = float if type(item.default) is float else Any
            hints.setdefault(item.name, hint | None if item.default is None and isinstance(hint, type) else hint)
        if not any(item.kind is item.VAR_KEYWORD for item in parameters):
            return hints, False
    return hints, True


def _locate(key: str, path: str) -> Any:
    if path.startswith(("apex.amp", "apex.parallel")):
        native = (
            "trainer.precision=16-mixed" if "amp" in path else "trainer.devices=N (and trainer.sync_batchnorm=true)"
        )
        raise InputError(f"`{path}` was removed from apex; use {native}")
    try:
        return get_object(path)
    except (ImportError, ValueError) as error:
        if path.startswith("apex."):
            raise InputError(
                f"`{key}` needs NVIDIA's apex, built from its source (PyPI's `apex` is another project); "
                "torch's own optimizers with fused=true do the same work"
            ) from None
        module_name, _, name = path.rpartition(".")
        module = sys.modules.get(module_name)
        hint = nearest(name, [item for item in dir(module) if item[0] != "_"]) if module else error.__cause__ or error
        raise InputError(f"`{key}` is `{path}`, which cannot be imported; {hint}") from None


def _check_node(key: str, node: Any) -> None:
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, dict):
        return
    if "_target_" in node:
        hints, open_ended = _keywords(_locate(f"{key}._target_", node["_target_"]))
        for name in [name for name in node if name not in HYDRA_KEYS]:
            if name in ("opt_level", "amp_level", "amp_backend") and name not in hints:
                raise InputError(f"`{key}.{name}` belongs to apex.amp, which is gone; use trainer.precision=16-mixed")
            if name in hints:
                _check_value(f"{key}.{name}", node[name], hints[name])
            elif not open_ended:
                choices = (f"{key}.{hint}" for hint in hints if hint != "self")
                raise InputError(f"no key `{key}.{name}`; {nearest(f'{key}.{name}', choices)}")
    for name, child in node.items():
        _check_node(f"{key}.{name}", child)


def check_components(config: DictConfig) -> None:
    plain: Any = OmegaConf.to_container(config)
    for key, hint in TOP_LEVEL.items():
        _check_value(key, plain[key], hint)
    # `task` holds copies of other keys; it goes last, so that an error names the key that the user typed.
    for key in sorted(plain, key=lambda key: key == "task"):
        _check_node(key, plain[key])


def build(config: DictConfig, key: str, **arguments: Any) -> Any:
    try:
        return instantiate(config[key], **arguments, _convert_="all")
    except InstantiationException as error:
        cause: BaseException = error
        while isinstance(cause, InstantiationException) and cause.__cause__:
            cause = cause.__cause__
        if isinstance(cause, InputError):
            raise cause from None
        if isinstance(cause, ValueError | TypeError) or type(cause).__name__ == "MisconfigurationException":
            raise InputError(f"cannot build `{key}`: {cause}") from None
        raise cause from None
