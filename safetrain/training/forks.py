"""Forking a loader worker while a process group's threads are at work.

Those threads take a lock of the interpreter whenever they release a tensor. A child that is forked at such a moment
inherits the lock held, and on Python 3.11 never returns from `fork`; its rank would wait for a batch for ever.
"""

import os
import signal
import socket
from collections.abc import Callable

FIRST_PATIENCE_SECONDS = 2.0


def fork_until_alive(fork: Callable[[], int]) -> int:
    """The child runs nothing until its parent has answered it, so to replace one that is merely slow is safe too."""
    patience = FIRST_PATIENCE_SECONDS
    while True:
        parents_end, childs_end = socket.socketpair()
        with parents_end, childs_end:
            if not (child := fork()):
                parents_end.close()
                _ask_to_live(childs_end)
                return 0
            childs_end.close()
            parents_end.settimeout(patience)
            try:
                parents_end.send(parents_end.recv(1))
            except TimeoutError:
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)
                patience *= 2
                continue
            except ConnectionError:  # it has died, which is for its owner to find out
                pass
            return child


def _ask_to_live(parent: socket.socket) -> None:
    try:
        parent.settimeout(None)
        parent.send(b"?")
        if parent.recv(1):
            return
    except ConnectionError:
        pass
    os._exit(1)
