"""From a config name and overrides to one resolved config. Imports no torch."""

import re
import sys
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import setup_globals
from hydra.errors import HydraException
from hydra.types import RunMode
from hydra.version import setbase
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import InputError, nearest

PACKAGED = Path(str(files("safetrain.configs")))
PATH_KEYS = re.compile(
    r"(output_dir|[\w.]+\.(root|class_index|pretrained|\w*_paths?))=(?!(?:null|true|false)$|['\"]|\$\{)(.*)", re.DOTALL
)

OmegaConf.register_new_resolver("if_demo", lambda demo, full, *, _root_: demo if _root_.demo else full, replace=True)
OmegaConf.register_new_resolver("is_null", lambda value: value is None, replace=True)


def catalogue(user_folder: Path | None = None) -> dict[str, dict[str, Path]]:
    """Group (empty for config names) to option to the file that wins."""
    groups: dict[str, dict[str, Path]] = {}
    for folder in filter(None, (PACKAGED, user_folder)):
        for file in sorted([*folder.glob("*.yaml"), *folder.glob("*/*.yaml")]):
            groups.setdefault("" if file.parent == folder else file.parent.name, {})[file.stem] = file
    return groups


def _quote_path(override: str) -> str:
    """Hydra's grammar refuses most of what real paths hold: brackets, `=`, commas and any non-ASCII letter."""
    if match := PATH_KEYS.fullmatch(override):
        return "{}='{}'".format(match[1], match[3].replace("'", r"\'"))
    return override


def _parse(overrides: Sequence[str]) -> list[Any]:
    parsed = []
    for override in overrides:
        try:
            parsed.append(OverridesParser.create().parse_override(_quote_path(override)))
        except HydraException:
            raise InputError(
                f"cannot read the override `{override}`; write key=value, and quote an odd value: \"key='a b'\""
            ) from None
    return parsed


def expand_sweep(overrides: Sequence[str]) -> list[list[str]]:
    return BasicSweeper.split_arguments(_parse(overrides), max_batch_size=None)[0]


def _load(name: str, overrides: list[str], user_folder: Path | None) -> DictConfig:
    # Hydra's own --config-dir ranks below packaged configs, so a user's file of the same name would be ignored.
    search_path = ConfigSearchPathImpl()
    search_path.append("hydra", "pkg://hydra.conf")
    for folder in filter(None, (user_folder, PACKAGED)):
        search_path.append("main", f"file://{folder.resolve()}")
    search_path.append("schema", "structured://")
    Plugins.instance()  # registers the file:// and pkg:// sources
    setbase("1.3")
    setup_globals()
    config = ConfigLoaderImpl(search_path).load_configuration(name, overrides, RunMode.RUN)
    OmegaConf.set_struct(config, False)
    config.pop("hydra")
    return config


def _takes_any_argument(config: DictConfig, key: str) -> bool:
    """Whether `key` is an argument of a `_target_`, which `schema` checks against the signature."""
    parent = OmegaConf.select(config, key.rpartition(".")[0]) if "." in key else None
    return isinstance(parent, DictConfig) and "_target_" in parent


def _require_key(config: DictConfig, key: str) -> None:
    node: Any = config
    parts = key.split(".")
    for depth, part in enumerate(parts):
        if isinstance(node, DictConfig) and part not in node.keys():  # noqa: SIM118 (`in` is false for ???)
            prefix = "".join(f"{name}." for name in parts[:depth])
            raise InputError(f"no key `{key}`; {nearest(prefix + part, (prefix + str(name) for name in node))}")
        if not isinstance(node, DictConfig) or depth == len(parts) - 1:
            return
        node = node[part]


def compose(name: str, overrides: Sequence[str], user_folder: Path | None = None) -> DictConfig:
    if user_folder is not None and not user_folder.is_dir():
        raise InputError(f"--config-dir is `{user_folder}`, which is not a folder")
    name = name.removesuffix(".yaml")
    groups = catalogue(user_folder)
    if name not in groups[""]:
        raise InputError(f"no config `{name}`; {nearest(name, set(groups['']) - {'base'})}")
    if user_folder is not None:
        print(f"config: {groups[''][name]}", file=sys.stderr)

    choices, values = [], []
    for override in _parse(overrides):
        key, line = override.key_or_group, override.input_line
        if override.is_sweep_override():
            raise InputError(f"`{line}` has several values; add --multirun, or quote it: \"{key}='a,b'\"")
        if key in groups and isinstance(option := override.value(), str):
            if option not in groups[key]:
                raise InputError(f"the group `{key}` has no option `{option}`; {nearest(option, groups[key])}")
            choices.append(line)
        else:
            values.append(override)
    try:
        written = _load(name, choices, user_folder)
        base = _load("base", [], None)
        written = DictConfig(OmegaConf.merge(base, written))
        lines = []
        for override in values:
            key, line = override.key_or_group, override.input_line
            if not (override.is_delete() or _takes_any_argument(written, key) or ("+" in line[0] and "." in key)):
                _require_key(written, key)
            lines.append(line if override.is_delete() else f"++{line.lstrip('+')}")
        config = _load(name, choices + lines, user_folder)
        config = DictConfig(OmegaConf.merge({"name": name}, base, config))
        _refuse_unused_keys(config, base)
        return DictConfig(OmegaConf.to_container(config, resolve=True, throw_on_missing=True))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, UnicodeDecodeError) as error:
        raise InputError(f"the config `{name}` does not compose: {error.__cause__ or error}") from None


def _refuse_unused_keys(config: DictConfig, base: DictConfig) -> None:
    """A top-level key that is not ours and that nothing refers to is a typo."""
    text = OmegaConf.to_yaml(config)
    known = {"name", "task", "data", *map(str, base)}
    for key in map(str, config):
        if key not in known and not re.search(rf"\$\{{{re.escape(key)}[.}}]", text):
            raise InputError(f"nothing uses the key `{key}`; {nearest(key, known)}")
    for key in ("task", "data", "trainer", "model", "optimizer"):
        if key in config and config[key] is None:
            raise InputError(f"`{key}:` has nothing under it, which erases its settings; fill it or remove it")
    for key in ("task", "data"):
        if "_target_" not in (config.get(key) or {}):
            raise InputError(f"the config needs `{key}._target_`, naming a Lightning {'Data' * (key == 'data')}Module")
