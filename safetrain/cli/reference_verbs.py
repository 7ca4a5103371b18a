"""`list` and `explain`."""

import argparse
import signal
from pathlib import Path

from ..findings.codes import HEADLINES, explain


def _list(user_folder: Path | None) -> None:
    from .compose import catalogue

    groups = catalogue(user_folder)
    print("configs (--config-name NAME):")
    for name, file in groups.pop("").items():
        if name != "base":
            first_line = file.read_text(encoding="utf-8-sig").partition("\n")[0]
            print(f"  {name:<18}{first_line[1:].strip() if first_line.startswith('#') else ''}")
    print("\ngroups (GROUP=OPTION):")
    for group, options in sorted(groups.items()):
        print(f"  {group:<18}{', '.join(options)}")
    print("\ncodes (safetrain explain CODE):")
    for code, headline in HEADLINES.items():
        print(f"  {code:<18}{headline}")


def main(verb: str, parser: argparse.ArgumentParser, argv: list[str]) -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `safetrain list | head` ends quietly
    if verb == "list":
        parser.add_argument("--config-dir", type=Path, metavar="DIR", help="list your configs too")
        _list(parser.parse_args(argv).config_dir)
    else:
        parser.add_argument("code", metavar="CODE", help="such as ST101")
        print(explain(parser.parse_args(argv).code), end="")
    return 0
