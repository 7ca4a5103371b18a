"""Running a program as Python would, with the guard in each of its processes. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..findings.finding import Finding
from ..findings.report import Report
from .mailbox import VARIABLE, Mailbox, Orders

TIMED_OUT = 124
GRACE_SECONDS = 30


@dataclass
class Outcome:
    status: int
    report: Report
    checked: bool
    """Whether any backward ran."""
    ended_early: bool
    values: list[Any]
    """What the recorder posted, if the orders asked for it."""

    @property
    def failed(self) -> bool:
        return self.status != 0 and not self.ended_early


def _wait(process: subprocess.Popen[bytes], timeout: float | None) -> int:
    """Ctrl-C reaches the program from the terminal; signals sent to us alone are passed on."""
    handlers = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        handlers[number] = signal.signal(number, lambda received, _: process.send_signal(received))
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # first, so that a launcher such as torchrun can end its workers
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        process.kill()
        process.wait()
        status = TIMED_OUT
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def launch(command: Sequence[str], orders: Orders, timeout: float | None = None, **popen_options: Any) -> Outcome:
    """`command` is what would follow `python`."""
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        mailbox = Mailbox(folder)
        mailbox.write_orders(orders)
        search_path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
        environment = {**os.environ, VARIABLE: folder, "PYTHONPATH": os.pathsep.join(search_path)}
        if orders.record:
            environment.setdefault("PYTHONHASHSEED", "0")
        status = _wait(subprocess.Popen([sys.executable, *command], env=environment, **popen_options), timeout)
        report = Report()
        report.extend(map(Finding.from_json, mailbox.collect("finding")))
        checked, ended_early = bool(mailbox.collect("checked")), bool(mailbox.collect("limit"))
        return Outcome(status, report, checked, ended_early, mailbox.collect("values"))
