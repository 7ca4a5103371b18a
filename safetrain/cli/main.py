"""The verbs. Each imports what it needs, so that `--help` and `list` answer without torch."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__
from ..errors import InputError, SafeTrainError, nearest

VERBS = {
    "fit": ("config_verbs", "train a config"),
    "preflight": ("config_verbs", "check one forward and backward of a config; needs no data set"),
    "validate": ("config_verbs", "score a checkpoint on the validation set"),
    "test": ("config_verbs", "score a checkpoint on the test set"),
    "predict": ("config_verbs", "write a checkpoint's predictions"),
    "export": ("config_verbs", "export a checkpoint with torch.export and to ONNX"),
    "check": ("program_verbs", "execute an unchanged program once and report its faults"),
    "run": ("program_verbs", "train an unchanged program, repaired and guarded"),
    "fix": ("program_verbs", "execute a program several times, and print or apply a verified patch"),
    "list": ("reference_verbs", "list the configs, their groups and the finding codes"),
    "explain": ("reference_verbs", "explain a finding's code"),
}


def main(argv: Sequence[str] | None = None) -> int:
    # `sys.argv` stays as it is: Lightning starts the other ranks from it.
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="safetrain",
        description="Right gradients or a stop, for PyTorch.",
        epilog="verbs:\n" + "\n".join(f"  {verb:<11}{summary}" for verb, (_, summary) in VERBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"safetrain {__version__}")
    parser.add_argument("verb", help="one of those below; `safetrain VERB --help` has its options")
    verb = parser.parse_args(argv[:1] or ["--help"]).verb
    if verb not in VERBS:
        parser.error(f"no verb `{verb}`; {nearest(verb, VERBS)}")
    module, summary = VERBS[verb]
    verb_parser = argparse.ArgumentParser(prog=f"safetrain {verb}", description=summary, allow_abbrev=False)
    try:
        return import_module(f".{module}", __package__).main(verb, verb_parser, argv[1:])
    except SystemExit:  # also a stop that another rank has shown
        raise
    except InputError as error:
        # A loader worker's error arrives wrapped in its traceback.
        print(f"error: {str(error).rpartition('InputError: ')[2].strip()}", file=sys.stderr)
        return 2
    except SafeTrainError as error:
        print(str(error).strip(), file=sys.stderr)
        return 1
