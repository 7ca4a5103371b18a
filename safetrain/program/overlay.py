"""Executing patched source in place of files that stay as they are. Imports no torch."""

import io
import linecache
import os
import sys
import tokenize
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import IO

from .mailbox import own_mailbox


def _serve(overlay: Mapping[str, str]) -> None:
    open_code, get_code = io.open_code, SourceFileLoader.get_code

    def stand_in(path: str) -> str | None:
        if (patched := overlay.get(os.path.realpath(path))) is not None:
            with tokenize.open(patched) as file:  # for ignore comments, tracebacks and `inspect`
                linecache.cache[path] = (0, None, file.readlines(), path)
        return patched

    def open_patched(path: str) -> IO[bytes]:
        """For `runpy`, by which a spawned child loads its parent's script."""
        return open_code(stand_in(path) or path)

    def get_patched(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        """Cached bytecode is neither read nor written."""
        if (patched := stand_in(loader.path)) is None:
            return get_code(loader, fullname)
        return loader.source_to_code(Path(patched).read_bytes(), loader.path)

    io.open_code = open_patched
    SourceFileLoader.get_code = get_patched  # type: ignore[method-assign, assignment]


def run_script() -> None:
    """What `python SCRIPT ARGS` does, from `python -c ... SCRIPT ARGS`."""
    del sys.argv[0]
    script = Path(sys.argv[0]).absolute()
    if not sys.flags.safe_path:
        sys.path[0] = str(script.resolve().parent)
    loader = SourceFileLoader("__main__", str(script))
    namespace = vars(sys.modules["__main__"])
    namespace.update(__file__=str(script), __loader__=loader, __cached__=None)
    exec(loader.get_code("__main__"), namespace)  # type: ignore[arg-type]


def install() -> None:
    mailbox = own_mailbox()
    overlay = mailbox.read_orders().overlay if mailbox else {}
    if not overlay:
        return
    if os.path.realpath(sys.argv[0]) in overlay:  # the interpreter reads a script itself, past every hook
        options = sys.orig_argv[1 : -len(sys.argv)]
        start = f"__import__('sys').modules['{__name__}'].run_script()"
        os.execv(sys.executable, [sys.executable, *options, "-c", start, *sys.argv])
    _serve(overlay)
