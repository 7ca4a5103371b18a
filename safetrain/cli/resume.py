"""Which settings may differ when a run is resumed."""

import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..training.checkpoint_io import SECTION, read_checkpoint

_TRAINER_FREE = """
    accelerator devices num_nodes strategy plugins benchmark deterministic detect_anomaly inference_mode max_time
    callbacks logger log_every_n_steps profiler default_root_dir enable_* check_val_every_n_epoch val_check_interval
    num_sanity_val_steps limit_val_batches limit_test_batches limit_predict_batches min_steps min_epochs
"""
FREE = (
    "name",
    "output_dir",
    "checkpoint_minutes",
    "data.root",
    "data.num_workers",
    "data.eval_batch_size",
    "data.predict_path",
    "task.compile",
    "*.pretrained",
    *(f"trainer.{name}" for name in _TRAINER_FREE.split()),
)
"""Where things are, what they run on, and how the run is watched."""
LENGTH = ("trainer.max_steps", "trainer.max_epochs")
UNSET = "unset"


def _flat(node: Any, key: str = "") -> dict[str, Any]:
    if any(fnmatchcase(key, pattern) for pattern in FREE):
        return {}
    if not isinstance(node, dict):
        return {key: node}
    children = (_flat(child, f"{key}.{name}" if key else str(name)) for name, child in node.items())
    return {name: value for child in children for name, value in child.items()}


def changed_settings(before: dict[str, Any], now: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    old, new = _flat(before), _flat(now)
    pairs = {key: (old.get(key, UNSET), new.get(key, UNSET)) for key in {**old, **new}}
    changed = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    # `task` holds copies of other keys; name the one that the user typed.
    typed = [pair for key, pair in changed.items() if not key.startswith("task.")]
    return {key: pair for key, pair in changed.items() if not (key.startswith("task.") and pair in typed)}


def check_resumable(path: Path, config: dict[str, Any], ranks: int) -> None:
    checkpoint = read_checkpoint(path)
    if SECTION not in checkpoint:
        raise InputError(f"{path} was not written by `safetrain fit`, so it holds no run to resume")
    saved = checkpoint[SECTION]
    changed = changed_settings(saved["config"], config)
    lengths = {key: changed.pop(key) for key in LENGTH if key in changed}
    if saved["batch_size"] * len(saved["ranks"]) == (config["data"].get("batch_size") or 1) * ranks:
        changed.pop("data.batch_size", None)  # the same total batch, on another number of ranks
    if changed:
        lines = "".join(f"\n  {key} was {old}, and is now {new}" for key, (old, new) in changed.items())
        raise InputError(f"cannot resume {path} with other settings:{lines}\nGive the run's own, or start a new run")
    epochs_begun = checkpoint["loops"]["fit_loop"]["epoch_progress"]["current"]["ready"]
    if 0 < (config["trainer"].get("max_epochs") or 0) < epochs_begun:
        raise InputError(f"cannot resume {path}: it is already past trainer.max_epochs")
    print(f"resuming {path} at step {checkpoint['global_step']}", file=sys.stderr)
    for key, (old, new) in lengths.items():
        print(f"note: {key} was {old} and is now {new}; a schedule that depends on it changes too", file=sys.stderr)
