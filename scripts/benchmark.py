"""Time safetrain beside its baselines. Linux only."""

import argparse
import os
import platform
import subprocess
import tempfile
from dataclasses import replace

import torch
from benchmarks import commands, guards, indexing, profiles, recipes
from benchmarks.timing import Settings

ROWS = [
    *(guards.mixin, guards.ledger, guards.repaired, guards.preflight, guards.verbs, guards.memory, guards.ranks),
    *(recipes.imagenet, recipes.others, recipes.metrics, recipes.parts, commands.commands, indexing.indexing),
    *(profiles.owners, profiles.operators),
]


def hardware(settings: Settings) -> str:
    query = (
        "nvidia-smi --query-gpu=name --format=csv,noheader"
        if settings.device == "cuda"
        else "lscpu | grep 'Model name'"
    )
    name = subprocess.getoutput(query).rpartition(":")[2].strip()
    software = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{name}; {os.cpu_count()} cores, {settings.threads} thread(s) in each process; {software}"


def main() -> None:
    rows = {row.__name__: row for row in ROWS}
    epilog = "rows:\n" + "\n".join(f"  {name:<11}{row.__doc__}" for name, row in rows.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=10, help="of timed work for each contender")
    parser.add_argument("--full-size", action="store_true", help="full-size recipes on a CPU too")
    parser.add_argument("--only", default="", metavar="REGEX", help="only the models and recipes that match")
    args = parser.parse_args()
    if unknown := set(args.rows) - rows.keys():
        parser.error(f"no row {unknown.pop()}")
    settings = Settings(args.device, args.threads, args.seconds, args.full_size or args.device == "cuda", args.only)
    settings = replace(settings, pins=args.device == "cpu")
    print(hardware(settings))
    with tempfile.TemporaryDirectory() as tempfile.tempdir:  # contenders are killed, and so clean nothing up
        for name in args.rows or rows:
            print(f"\n{name}: {rows[name].__doc__}", flush=True)
            rows[name](settings)


if __name__ == "__main__":
    main()
