"""`check`, `run` and `fix`: the verbs that execute an unchanged program."""

import argparse
import sys
from pathlib import Path

from ..errors import InputError
from ..findings.codes import known_codes
from ..program.launch import launch
from ..program.mailbox import Orders


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"`{text}` is not a whole number of 1 or more")
    return int(text)


def _parse(verb: str, parser: argparse.ArgumentParser, argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser.usage = "%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--ignore", action="append", default=[], metavar="CODE", help="do not report or stop on CODE")
    if verb == "check":
        parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings to FILE")
    if verb != "run":
        parser.add_argument("--steps", type=_positive, metavar="N", help="end the program after N optimizer steps")
    if verb == "fix":
        parser.add_argument("--write", action="store_true", help="apply the patch to your own files")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a script to run, and its arguments")
    args = parser.parse_args(argv)
    args.ignore = sorted(known_codes(args.ignore))
    if args.module:
        return args, ["-m", *args.module, *args.script]
    if not args.script:
        parser.error("name a SCRIPT, or -m MODULE")
    if not Path(args.script[0]).exists():
        hint = "; for torchrun, use -m torch.distributed.run" if args.script[0] == "torchrun" else ""
        raise InputError(f"there is no script {args.script[0]}{hint}")
    return args, args.script


def require_writable(file: Path | None) -> None:
    if file is not None and (file.is_dir() or not file.parent.is_dir()):
        raise InputError(f"--json cannot write {file}: it must name a file in a folder that exists")


def _check(args: argparse.Namespace, command: list[str]) -> int:
    require_writable(args.json)
    outcome = launch(command, Orders(diagnose=True, ignore=args.ignore, steps=args.steps))
    if args.json is not None:
        outcome.report.write(args.json)
    ending = f"; the program exited with status {outcome.status}" if outcome.failed else ""
    if outcome.report.findings:
        print(f"\n{outcome.report}\n\ncheck: {outcome.report.summary(training=False)}{ending}", file=sys.stderr)
        return 1
    if outcome.failed or not outcome.checked:
        print(f"check: could not check{ending or '; the program ran no backward pass'}", file=sys.stderr)
        return 2
    print("check: no findings", file=sys.stderr)
    return 0


def main(verb: str, parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args, command = _parse(verb, parser, argv)
    if verb == "check":
        return _check(args, command)
    if verb == "run":
        return launch(command, Orders(diagnose=False, ignore=args.ignore)).status
    from ..patch.fix import fix

    return fix(command, Orders(diagnose=True, ignore=args.ignore, steps=args.steps), write=args.write)
