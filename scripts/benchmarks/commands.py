"""Whole commands, from the shell's prompt to their exit."""

import shlex
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetrain.recipes.edgeai_mbv3lite.network import mobilenetv3_lite

from safetrain.training.checkpoint_io import SafeCheckpointIO

from .timing import Settings, Tick, race, repeat, show

PROGRAM = """
import torch
layer = torch.nn.Linear(64, 64)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
for _ in range(20):
    gate = layer(torch.randn(32, 64)).sigmoid()
    {}
    optimizer.zero_grad()
    gate.mean().backward()
    optimizer.step()
"""


def _execute(line: str, folder: Path, tick: Tick) -> None:
    for number in range(sys.maxsize):
        command = [sys.executable, *shlex.split(line.format(number=number, next=number + 2))]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode > ("faulty.py" in line) or "Traceback" in done.stderr:
            raise RuntimeError(done.stderr)
        tick()


def _save_and_load(safely: bool, copies: int, tick: Tick) -> None:
    state = {"state_dict": torch.nn.ModuleList(mobilenetv3_lite() for _ in range(copies)).state_dict()}
    path, io = Path(tempfile.mkdtemp(), "last.ckpt"), SafeCheckpointIO()
    if safely:
        repeat(lambda: (io.save_checkpoint(state, path), io.load_checkpoint(path)), tick)
    repeat(lambda: (torch.save(state, path), torch.load(path)), tick)


def commands(settings: Settings) -> None:
    """Start-up, `check`, `run`, `fix`, saving and resuming."""
    folder = Path(tempfile.mkdtemp())
    (folder / "correct.py").write_text(PROGRAM.format("gate = gate * 3"))
    (folder / "faulty.py").write_text(PROGRAM.format("gate *= 3"))
    config = f"--config-name edgeai_mbv3lite trainer.accelerator={settings.device}"
    races = {
        "a 20-step program": {
            "python": "correct.py",
            **{verb: f"-m safetrain {verb} faulty.py" for verb in ("run", "check", "fix")},
        },
        "start-up": {
            "importing Lightning and torchvision": "-c 'import lightning, torchvision'",
            "list": "-m safetrain list",
            "preflight": f"-m safetrain preflight {config}",
            "fit, one step": f"-m safetrain fit {config} trainer.max_steps=1 output_dir={{number}}",
            "resume, one step": f"-m safetrain fit {config} trainer.max_steps={{next}} output_dir=resumed --resume",
        },
    }
    first_step = f"-m safetrain fit {config} trainer.max_steps=1 output_dir=resumed"
    subprocess.run([sys.executable, *first_step.split()], cwd=folder, capture_output=True, check=True)
    for title, lines in races.items():
        show(title, race({name: partial(_execute, line, folder) for name, line in lines.items()}, settings, 1))
    for copies in 1, 32:
        contenders = {"torch.save and torch.load": partial(_save_and_load, False, copies)}
        contenders["synced, renamed and verified"] = partial(_save_and_load, True, copies)
        show(f"a checkpoint of {16 * copies} MB", race(contenders, settings, 1))
