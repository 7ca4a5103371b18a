"""Running a program as Python would, with the guard in each of its processes. Imports no torch."""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..findings.finding import Finding
from ..findings.report import Report
from .mailbox import VARIABLE, Mailbox, Orders


@dataclass
class Outcome:
    status: int
    report: Report
    checked: bool
    """Whether any backward ran."""
    ended_early: bool


def _wait(process: subprocess.Popen[bytes]) -> int:
    """Ctrl-C reaches the program from the terminal; signals sent to us alone are passed on."""
    handlers = {signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None)}
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        handlers[number] = signal.signal(number, lambda received, _: process.send_signal(received))
    try:
        status = process.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 128 - status if status < 0 else status


def launch(command: Sequence[str], orders: Orders, **popen_options: Any) -> Outcome:
    """`command` is what would follow `python`."""
    with tempfile.TemporaryDirectory(prefix="safetrain-") as folder:
        mailbox = Mailbox(folder)
        mailbox.write_orders(orders)
        search_path = filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
        environment = {**os.environ, VARIABLE: folder, "PYTHONPATH": os.pathsep.join(search_path)}
        status = _wait(subprocess.Popen([sys.executable, *command], env=environment, **popen_options))
        report = Report()
        report.extend(map(Finding.from_json, mailbox.collect("finding")))
        return Outcome(status, report, bool(mailbox.collect("checked")), bool(mailbox.collect("limit")))
