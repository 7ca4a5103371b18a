"""Arguments of the verbs that take a config, and sweeps over them."""

import argparse
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from ..errors import InputError
from .compose import compose, expand_sweep
from .run_folder import fresh_folder


def _parse(verb: str, parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    parser.add_argument("--config-name", "-cn", required=True, metavar="NAME", help="`safetrain list` shows them")
    parser.add_argument("--config-dir", "-cd", type=Path, metavar="DIR", help="your configs; searched before ours")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides")
    parser.add_argument("--print-config", action="store_true", help="print the resolved config and stop")
    parser.set_defaults(multirun=False, checkpoint=None, resume=None, json=None)
    if verb == "fit":
        parser.add_argument("--resume", nargs="?", const="", metavar="CKPT", help="default: the run's last checkpoint")
        parser.add_argument("--multirun", "-m", action="store_true", help="one run for each value of key=a,b,c")
    elif verb == "preflight":
        parser.add_argument("--json", type=Path, metavar="FILE", help="write the findings to FILE")
    else:
        parser.add_argument("--checkpoint", metavar="CKPT", help="one of ours, or one from the setup's original code")
    if verb == "export":
        parser.add_argument("--format", action="append", choices=["torch", "onnx"], help="default: both, if installed")
    args = parser.parse_intermixed_args(argv)
    if args.resume and re.match(r"[+~]*[\w.]+=", args.resume) and not Path(args.resume).exists():
        args.overrides.append(args.resume)  # `--resume key=value`
        args.resume = ""
    return args


def _sweep(args: argparse.Namespace) -> int:
    """Each job is a process of its own, because Lightning starts a job's other ranks from its command line."""
    if args.resume is not None:
        raise InputError("--resume continues one run, so it cannot go with --multirun")
    jobs = expand_sweep(args.overrides)
    configs = [compose(args.config_name, job, args.config_dir) for job in jobs]
    from .schema import check_components

    for config in configs:
        check_components(config)
    parent = Path(configs[0].output_dir) if configs[0].output_dir else fresh_folder(Path("runs", configs[0].name))
    flags = ["--config-name", args.config_name, *(["--config-dir", str(args.config_dir)] if args.config_dir else [])]
    status = 0
    for number, job in enumerate(jobs):
        print(f"job {number}: {shlex.join(job)}", flush=True)
        settings = [override for override in job if not override.startswith("output_dir=")]
        folder = f"output_dir={parent / str(number)}"
        status = subprocess.call([sys.executable, "-m", "safetrain", "fit", *flags, *settings, folder]) or status
    return status


def main(verb: str, parser: argparse.ArgumentParser, argv: list[str]) -> int:
    args = _parse(verb, parser, argv)
    # A user's `_target_` may live beside their configs or in the current folder.
    sys.path += [os.fspath(folder.resolve()) for folder in (args.config_dir, Path()) if folder]
    if args.multirun:
        return _sweep(args)
    config = compose(args.config_name, args.overrides, args.config_dir)
    if args.print_config:
        from omegaconf import OmegaConf

        print(OmegaConf.to_yaml(config), end="")
        return 0
    from . import jobs

    return jobs.run(verb, config, args)
