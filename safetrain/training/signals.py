"""Signals become a flag, which the ranks agree on between steps. A handler that talked to other ranks would hang."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

IMPATIENCE_SECONDS = 2.0
"""A second Ctrl-C this long after the first ends the process at once. Sooner, it may be a launcher's copy."""

_listener: "StopSignals | None" = None


class Stopped(SystemExit):
    """Every rank raises this at the same point, once the run's last checkpoint is safe."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


@contextmanager
def handled(handlers: dict[signal.Signals, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


class StopSignals:
    """While `listening`, `received` is the first signal that reached this rank or one of its loader workers."""

    def __init__(self, requeue_signal: signal.Signals | None = None) -> None:
        self.requeue_signal = requeue_signal
        self.numbers = [signal.SIGTERM, signal.SIGINT, *([requeue_signal] if requeue_signal else [])]
        self.received = 0
        self._since = 0.0
        self._pid = os.getpid()

    def _note(self, number: int, _: FrameType | None) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        elif number == self.received == signal.SIGINT and time.monotonic() - self._since > IMPATIENCE_SECONDS:
            os._exit(128 + number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        global _listener
        _listener = self
        try:
            with handled(dict.fromkeys(self.numbers, self._note)):
                yield
        finally:
            _listener = None

    def _relay(self) -> None:
        """Runs in a forked worker, which must outlive the signal: its rank needs a batch to reach the next step."""
        while True:
            arrived = signal.sigwaitinfo(self.numbers)
            parent = os.getppid()
            if arrived.si_pid == parent or parent != self._pid:  # the loader is shutting down, or the rank is gone
                if arrived.si_signo == signal.SIGTERM:
                    os._exit(0)
            elif arrived.si_signo != signal.SIGINT:  # Ctrl-C reaches the rank by itself
                os.kill(self._pid, arrived.si_signo)


def _shield_worker() -> None:
    if _listener is not None:
        # Blocked, not handled: torch installs its own SIGTERM handler in each worker, after this has run.
        signal.pthread_sigmask(signal.SIG_BLOCK, _listener.numbers)
        threading.Thread(target=_listener._relay, daemon=True).start()


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(after_in_child=_shield_worker)


def requeue_slurm_job() -> None:
    job = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        subprocess.run(["scontrol", "requeue", job], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"error: SLURM job {job} was not requeued: {error}", file=sys.stderr)
