"""What several test files share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from safetrain.cli.compose import compose
from safetrain.cli.schema import build, check_components

REPOSITORY = Path(__file__).parents[1]
SHARED = Path(os.environ.get("SAFETRAIN_SAMPLES", REPOSITORY.parent / "shared"))


def sample(relative):
    """A real sample, which is not ours to publish; the test is skipped where it is absent."""
    if not (SHARED / relative).exists():
        pytest.skip(f"needs the sample {relative}")
    return SHARED / relative


def python(*arguments, cwd=None, status=0, timeout=600):
    """Run Python on one thread, and demand the exit status. The result's `stdout` holds both streams."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        text=True,
        timeout=timeout,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={"OMP_NUM_THREADS": "1", **os.environ},
    )
    assert status is None or done.returncode == status, done.stdout[-6000:]
    return done


def safetrain(*arguments, **options):
    return python("-m", "safetrain", *arguments, **options)


def fit(name, folder, *overrides, **options):
    """Train through the command line, and return the run's metrics."""
    safetrain("fit", "--config-name", name, f"output_dir={folder}", *overrides, **options)
    return read_json(folder / "metrics.json")


def components(name, *overrides):
    """A config's task and data module, built in this process."""
    config = compose(name, overrides)
    check_components(config)
    return build(config, "task"), build(config, "data")


def read_json(path):
    return json.loads(Path(path).read_text())
