"""`safetrain fix`. The diff alone goes to stdout."""

import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..findings.finding import Finding
from ..findings.render import render
from ..findings.source import is_installed
from ..program.launch import launch
from ..program.mailbox import Orders
from .behaviour import Run
from .files import Files, shown
from .search import Execute, NotRepeatable, Search, is_overwrite

NOTHING_LEFT, FINDINGS_LEFT, COULD_NOT_VERIFY = 0, 1, 2
_INTERRUPTED = {128 + number for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


class _Program:
    def __init__(self, command: list[str], orders: Orders) -> None:
        self.command, self.orders = command, replace(orders, record=True)
        self.runs = 0
        self._time_limit: float | None = None

    def __call__(self, contents: Mapping[str, bytes], purpose: str) -> Run:
        self.runs += 1
        _say(f"fix: executing the program (run {self.runs}), {purpose}")
        with tempfile.TemporaryDirectory(prefix="safetrain-") as name:
            folder, started = Path(name), time.monotonic()
            overlay = {file: str(folder / f"{index}.py") for index, file in enumerate(contents)}
            for file, content in contents.items():
                Path(overlay[file]).write_bytes(content)
            with (folder / "out").open("ab") as out, (folder / "err").open("ab") as err:
                orders = replace(self.orders, overlay=overlay)
                outcome = launch(
                    self.command, orders, self._time_limit, stdin=subprocess.DEVNULL, stdout=out, stderr=err
                )
            if outcome.status in _INTERRUPTED:
                raise SystemExit(outcome.status)
            # A loop may have waited for the write that an edit takes away.
            self._time_limit = self._time_limit or 60 + 10 * (time.monotonic() - started)
            stdout, stderr = ((folder / stream).read_bytes().decode(errors="replace") for stream in ("out", "err"))
            return Run(outcome, stdout, stderr)


def _obstacle(reference: Run) -> str | None:
    """Why this run cannot be what patched runs are compared with."""
    outcome = reference.outcome
    if outcome.failed:
        _say(reference.stderr.rstrip())
        return f"the program exited with status {outcome.status}"
    if not outcome.checked:
        return "the program ran no backward pass"
    if any(is_overwrite(finding) and not finding.repaired for finding in outcome.report.findings):
        return "an overwrite could not be repaired, so there are no right gradients to compare with"
    return None


def _show_unpatched(finding: Finding, search: Search) -> None:
    objections = Counter(search.objections.get((finding.culprit.file, finding.culprit.line), []))
    if not is_overwrite(finding):
        notes = ["not patched: this has several possible meanings, and only you know which one is meant"]
    elif objections:
        notes = [
            f"not patched: {_counted(count, 'edit')} turned down: {reason}" for reason, count in objections.items()
        ]
    else:
        notes = ["not patched: no small edit fits this code"]
    _say(f"\n{render(replace(finding, notes=[*finding.notes, *notes]), suggest=False)}\n")


def patch_program(execute: Execute, *, write: bool) -> tuple[int, str]:
    """The exit status and the verdict."""
    files = Files()
    reference = execute({}, "unchanged, with overwrites repaired")
    findings = reference.outcome.report.findings
    obstacle = _obstacle(reference)
    search = Search(files, execute, reference)
    if obstacle is None:
        try:
            edits, left = search.run()
        except NotRepeatable as chance:
            obstacle = f"the program is not repeatable: two unchanged runs with the same seeds show {chance}"
    if obstacle is not None:
        _say(f"\n{reference.outcome.report}\n" if findings else "")
        return COULD_NOT_VERIFY, f"no patch, because {obstacle}"
    if not findings:
        return NOTHING_LEFT, "no findings"

    for finding in left:
        _show_unpatched(finding, search)
    edited = files.edited(edits)
    sys.stdout.buffer.write(b"".join(map(files.diff, edited.values())))
    sys.stdout.flush()
    if not edited:
        return FINDINGS_LEFT, f"no patch for {_counted(len(findings), 'finding')}"
    own = {file: source for file, source in edited.items() if not is_installed(file)}
    verdict = [f"verified a patch for {len(findings) - len(left)} of {_counted(len(findings), 'finding')}"]
    if own and write:
        files.write(own)
        verdict.append(f"wrote {', '.join(map(shown, own))}")
    elif own:
        verdict.append("--write applies it")
    verdict += [f"left {shown(file)} alone, as it is in an installed package" for file in edited if file not in own]
    return NOTHING_LEFT if write and not left and own == edited else FINDINGS_LEFT, "; ".join(verdict)


def fix(command: list[str], orders: Orders, *, write: bool) -> int:
    program = _Program(command, orders)
    status, verdict = patch_program(program, write=write)
    _say(f"fix: {verdict} (the program was executed {_counted(program.runs, 'time')})")
    return status
