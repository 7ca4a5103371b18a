"""One rank's finding or failure reaches all, with one message and no collective that could hang.

Messages go through the process group's key-value store, which a thread on each rank polls. Rank 0 speaks.
"""

import itertools
import json
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import distributed

from ..errors import InputError, SafeTrainError
from ..findings.finding import Finding

POLL_SECONDS = 0.25
GRACE_SECONDS = 1.5
"""How long rank 0 gets to meet the same error by itself."""
LIMIT_SECONDS = 15.0
"""After this, a rank that is still blocked in a collective is ended."""

_channels = itertools.count()


class QuietStop(SafeTrainError, SystemExit):
    """A stop that another rank, or another thread, has shown already. Uncaught, it exits 1 without a word."""

    def __init__(self, message: str, findings: Any = ()) -> None:
        super().__init__(message, findings)
        self.code = 1


class RankChannel:
    def __init__(self, on_finding: Callable[[Finding], None], parent_reports: bool) -> None:
        """With `parent_reports`, the ranks were spawned, and their parent shows the first error that it gets."""
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self._on_finding, self._parent_reports = on_finding, parent_reports
        store = distributed.distributed_c10d._get_default_store().clone()
        self._store = distributed.PrefixStore(f"safetrain-{next(_channels)}", store)
        self._read = 0
        self._stop: dict[str, Any] | None = None
        self._shown = False
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._listen, name="safetrain-ranks", daemon=True)
        self._thread.start()

    def _post(self, kind: str, content: Any) -> None:
        self._store.set(f"post-{self._store.add('posts', 1)}", json.dumps([kind, content]))

    def share(self, finding: Finding) -> None:
        self._post("finding", finding.to_json())

    def _receive(self) -> None:
        with self._lock, suppress(distributed.DistError):  # the store goes with the rank that hosts it
            while self._store.check([f"post-{self._read + 1}"]):
                self._read += 1
                kind, content = json.loads(self._store.get(f"post-{self._read}"))
                if kind == "finding":
                    self._on_finding(Finding.from_json(content))
                elif self._stop is None:
                    self._stop = content

    def _listen(self) -> None:
        while self._stop is None and not self._closed.wait(POLL_SECONDS):
            self._receive()
        if self._closed.wait(GRACE_SECONDS):
            return
        with self._lock:
            if self.rank == 0 and not self._parent_reports and not self._closed.is_set():
                print(self._message(), file=sys.stderr, flush=True)
                self._shown = True
                self._store.set("shown", "")
        if not self._closed.wait(LIMIT_SECONDS):
            os._exit(1)

    def _message(self) -> str:
        assert self._stop is not None
        return self._stop["text"]

    def _wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(distributed.DistError):
            while time.monotonic() < deadline and not condition():
                time.sleep(0.02)

    def _leave(self) -> None:
        with suppress(distributed.DistError):
            self._store.add("gone", 1)

    def raise_if_stopped(self) -> None:
        if self._stop is not None:
            raise SafeTrainError(self._message())

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._receive()

    def fail(self, error: Exception) -> BaseException:
        """What this rank should raise in place of `error`."""
        self._receive()
        if self._stop is None:
            plain = isinstance(error, SafeTrainError | InputError)
            text = str(error) if plain else f"rank {self.rank} failed:\n{''.join(traceback.format_exception(error))}"
            with suppress(distributed.DistError):
                self._post("stop", {"rank": self.rank, "type": type(error).__name__, "text": text})
        self.close()
        if self._stop is None:
            return error
        findings = getattr(error, "findings", ())
        own = self._stop["rank"] == self.rank or (self._stop["type"] == type(error).__name__ != "RuntimeError")
        spoken = (
            error if own else (InputError if self._stop["type"] == "InputError" else SafeTrainError)(self._message())
        )
        if self.rank == 0:
            with suppress(distributed.DistError):
                self._store.set("shown", "")
            # The store ends with this process, and a rank that then asks it prints a page of warnings.
            self._wait_until(lambda: self._store.add("gone", 0) >= self.ranks - 1, GRACE_SECONDS)
            return QuietStop(self._message(), findings) if self._shown else spoken
        if self._parent_reports:
            time.sleep(2 * POLL_SECONDS)  # for rank 0 to record the findings
            self._leave()
            return spoken
        # A launcher kills every rank when one exits, so rank 0 must have spoken, or be gone, first.
        self._wait_until(lambda: self._store.check(["shown"]), 4 * GRACE_SECONDS)
        self._leave()
        time.sleep(GRACE_SECONDS)
        return QuietStop(self._message(), findings)
