"""Starting a job's ranks, deciding things once for all of them, and ending the job when one is killed."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from lightning import Trainer
from lightning.fabric.utilities.distributed import _set_num_threads_if_needed
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher

from ..errors import InputError, SafeTrainError

T = TypeVar("T")

FIRST_RANK = "SAFETRAIN_FIRST_RANK_PID"
GRACE_SECONDS = 20.0
"""How long this rank has to end by itself after another one has exited with an error."""


def _abort(message: str, status: int) -> NoReturn:
    """The main thread may be waiting in a collective that will never finish, so nothing is unwound."""
    print(f"error: {message}", file=sys.stderr, flush=True)
    os._exit(status)


class RankLauncher(_SubprocessScriptLauncher):
    """Lightning's launcher polls every five seconds, kills in silence, and takes a clean stop for a failure."""

    _started = False
    _ending = threading.Lock()

    def launch(self, function: Callable, *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        if not self._started:
            self._started = True
            self.cluster_environment.validate_settings(num_devices=self.num_processes, num_nodes=self.num_nodes)
            if not self.cluster_environment.creates_processes_externally:
                os.environ[FIRST_RANK] = str(os.getpid())
                self._call_children_scripts()
                first = self.cluster_environment.node_rank() * self.num_processes
                for rank, process in enumerate(self.procs, first + 1):
                    threading.Thread(target=self._watch_child, args=(rank, process), daemon=True).start()
            elif os.environ.get(FIRST_RANK, str(os.getpid())) != str(os.getpid()):
                threading.Thread(target=self._watch_parent, daemon=True).start()
            _set_num_threads_if_needed(num_processes=self.num_processes)
        return function(*args, **kwargs)

    def _watch_child(self, rank: int, process: subprocess.Popen) -> None:
        status = process.wait()
        if status == 0:
            return
        if status > 0:  # it has shown its error, or it stopped together with this rank
            time.sleep(GRACE_SECONDS)
        with self._ending:
            for other in self.procs:
                other.kill()
            if status > 0:
                _abort(f"rank {rank} exited with status {status}, so the job ends", status)
            cause = " (often the system's answer to running out of memory)" * (-status == signal.SIGKILL)
            _abort(f"rank {rank} was killed by {signal.Signals(-status).name}{cause}, so the job ends", 128 - status)

    def _watch_parent(self) -> None:
        while os.getppid() == int(os.environ[FIRST_RANK]):
            time.sleep(0.2)
        time.sleep(2)  # at a normal end this rank is on its way out too
        _abort("the first rank of this node is gone, so the job ends", 1)

    def let_watchers_speak(self) -> None:
        """A killed rank shows up here as a broken connection. Its watcher has the better message, and ends the job."""
        for process in self.procs:
            with suppress(subprocess.TimeoutExpired):
                if process.wait(0.5 / len(self.procs)) < 0:
                    time.sleep(GRACE_SECONDS)


def meet(trainer: Trainer) -> None:
    """Start the other ranks and connect to them, ahead of the Trainer, so that they can share the run's folder."""
    if trainer.strategy.launcher is not None:
        trainer.strategy.launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def on_rank_zero(trainer: Trainer, function: Callable[[], T]) -> T:
    """Every rank calls this and gets rank 0's result. If that is a refusal, all end, and rank 0 shows it."""
    result: Any = None
    refusal: Exception | None = None
    if trainer.is_global_zero:
        try:
            result = function()
        except (InputError, SafeTrainError) as error:
            refusal = error
    status = 0 if refusal is None else 2 if isinstance(refusal, InputError) else 1
    result, status = trainer.strategy.broadcast((result, status))
    if refusal is not None:
        raise refusal
    if status:
        raise SystemExit(status)
    return result
