"""The two exceptions that safetrain raises."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .findings.finding import Finding


class InputError(Exception):
    """A setting or a file is wrong. The command line shows the message without a traceback and exits 2."""


class SafeTrainError(Exception):
    """Training was stopped before a wrong update reached the weights.

    Not a RuntimeError, so that a loop which catches those to survive out-of-memory batches does not swallow it.
    """

    def __init__(self, message: str, findings: Sequence["Finding"] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)


def nearest(word: str, choices: Iterable[str]) -> str:
    """The end of an error message about a mistyped `word`."""
    options = sorted(choices)
    if match := get_close_matches(word, options, n=1):
        return f"did you mean `{match[0]}`?"
    return f"choose from: {', '.join(options)}"
