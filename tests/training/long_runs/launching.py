"""Runs of the command line, forked from a process that has imported torch, so that each starts in milliseconds."""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import torch

HERE = Path(__file__).parent
STACKS = signal.SIGRTMIN
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["safetrain.cli.jobs", "safetrain.training.figures", "torch._dynamo", "torch.utils.tensorboard", "timm"]
)


def _be_rank(arguments, cwd, log, scratch, environment):
    from safetrain.cli.main import main

    gc.freeze()  # or each collection would copy the pages of everything that was imported
    os.setsid()
    os.chdir(cwd)
    os.environ.update(environment)
    tempfile.tempdir = scratch
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    faulthandler.enable()
    faulthandler.register(STACKS)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    sys.exit(main(arguments))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(rank, ranks, nodes):
    each = ranks // nodes
    places = {"RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": rank % each, "GROUP_RANK": rank // each}
    return {"TORCHELASTIC_RUN_ID": "test", "LOCAL_WORLD_SIZE": each, **places} if ranks > 1 else {}


def srun(rank, ranks, nodes):
    each = ranks // nodes
    places = {"PROCID": rank, "NTASKS": ranks, "LOCALID": rank % each, "NODEID": rank // each, "NNODES": nodes}
    return {f"SLURM_{name}": value for name, value in {"JOB_ID": 77, "JOB_NAME": "train", **places}.items()}


def command(name, *arguments, verb="fit"):
    return [verb, "--config-name", name, "--config-dir", os.fspath(HERE), *map(str, arguments)]


class Job:
    """Each rank gets the environment that `launcher` would give it."""

    def __init__(self, cwd, name, *arguments, ranks=1, nodes=1, launcher=torchrun, environment=(), verb="fit"):
        self.log = Path(tempfile.mkdtemp(prefix="job", dir=cwd), "log")
        self.log.touch()
        # For what a killed rank leaves behind. Not under `cwd`: that path can be too long for a loader worker's socket.
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), **dict(environment)}
        self.ranks = []
        for rank in range(ranks):
            variables = {key: str(value) for key, value in {**launcher(rank, ranks, nodes), **meeting}.items()}
            details = (command(name, *arguments, verb=verb), cwd, self.log, self._scratch.name, variables)
            self.ranks.append(FORKS.Process(target=_be_rank, args=details))
            self.ranks[-1].start()

    def wait_until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or not self.ranks[0].is_alive():
                self.kill()
                raise AssertionError(self.log.read_text())
            time.sleep(0.002)

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, signal.SIGKILL)
            rank.join()

    def _show_stacks(self):
        for rank in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(rank.pid, STACKS)
            time.sleep(1)

    def finish(self, status=0, timeout=300):
        """Demand the exit status of every rank, and return what they printed."""
        deadline = time.monotonic() + timeout
        for rank in self.ranks:
            rank.join(max(0, deadline - time.monotonic()))
        statuses = [rank.exitcode for rank in self.ranks]
        if None in statuses:
            self._show_stacks()
            self.kill()
        output = self.log.read_text()
        expected = status if isinstance(status, list) else [status] * len(statuses)
        assert statuses == expected, f"exit statuses {statuses}, where None is a hang\n{output[-12000:]}"
        return output


def fit(cwd, name, *arguments, status=0, **options):
    return Job(cwd, name, *arguments, **options).finish(status)


def send(name, step, **options):
    """An override that has the run signal itself; see `toys.Send`."""
    settings = "".join(f",{key}:{value}" for key, value in options.items())
    return f"trainer.callbacks={{_target_:toys.Send,name:{name},step:{step}{settings}}}"


def load(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)


def differences(first, second, where=""):
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        first, second = dict(enumerate(first)), dict(enumerate(second))
    if isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys():
        return [place for key in first for place in differences(first[key], second[key], f"{where}/{key}")]
    if torch.is_tensor(first) and torch.is_tensor(second):
        return [] if torch.equal(first, second) else [where]
    return [] if not isinstance(first, dict) and first == second else [where]


def training_state(folder, name="last"):
    """All of a checkpoint except what records how the run was started."""
    checkpoint = load(folder, name)
    del checkpoint["safetrain"]["config"], checkpoint["callbacks"]
    del checkpoint["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]
    return checkpoint


def assert_same_run(first, second):
    for name in ("last", "best"):
        different = differences(training_state(first, name), training_state(second, name))
        assert not different, f"{len(different)} values of {name}.ckpt differ: {different[:3]} ... {different[-3:]}"
    assert (first / "metrics.json").read_text() == (second / "metrics.json").read_text()
