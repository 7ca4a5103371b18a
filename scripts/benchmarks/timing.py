"""Contenders take turns, each in a process of its own, so that a machine's drift hits all of them alike."""

import gc
import multiprocessing
import os
import re
import resource
import signal
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from safetrain.training.allocator import keep_freed_memory

Tick = Callable[[], None]
Contender = Callable[[Tick], object]
"""It works for ever, and calls the tick after each unit of work."""

TURN_SECONDS = 0.05
FEWEST_TURNS = 4


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    seconds: float
    """Of timed work, for each contender of a race."""
    full_size: bool
    only: str = ""
    """A regular expression for the names of the models and recipes to time."""
    keeps_memory: bool = True
    """For all contenders: how often glibc gives memory back varies between processes by more than a guard costs."""
    pins: bool = True
    """Whether all contenders get the same cores, and no others."""


@dataclass
class Result:
    turns: list[float] = field(default_factory=list)
    """Seconds for one unit of work, in each turn."""
    peak_mib: float = 0.0

    @property
    def mean(self) -> float:
        """Not the median, which would leave out the audits."""
        return statistics.fmean(self.turns)


def chosen(settings: Settings, names: Iterable[str]) -> list[str]:
    return [name for name in names if re.search(settings.only, name)]


def peak_mib(device: str) -> float:
    if device == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def _serve(contender: Contender, pipe: Connection, settings: Settings) -> None:
    os.setpgid(0, 0)  # its loader workers and ranks end with it
    errors, log = os.fdopen(os.dup(2), "w", buffering=1), Path(tempfile.mkdtemp(), "log")
    for stream in 1, 2:
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    if settings.pins:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-settings.threads :])
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    gc.collect()  # the first collection after a fork copies every page, which is no contender's cost
    if settings.keeps_memory:
        keep_freed_memory()
    units_left, started = 1, time.perf_counter()

    def tick() -> None:
        nonlocal units_left, started
        units_left -= 1
        if not units_left:
            if settings.device == "cuda":
                torch.cuda.synchronize()
            pipe.send((time.perf_counter() - started, peak_mib(settings.device)))
            units_left = pipe.recv()
            started = time.perf_counter()

    try:
        contender(tick)
    except BaseException:
        traceback.print_exc()
    print(log.read_text()[-4000:], file=errors)
    pipe.send(None)


def race(contenders: Mapping[str, Contender], settings: Settings, warm_up: int = 3, turn: int = 1) -> dict[str, Result]:
    """The first `warm_up` units and half a second go untimed. A turn is `turn` units or more."""
    pipes, processes = {}, []

    def take_turn(name: str, units: int | None) -> tuple[float, float]:
        if units:
            pipes[name].send(units)
        if (answer := pipes[name].recv()) is None:
            raise SystemExit(f"`{name}` ended early")
        return answer[0] / (units or 1), answer[1]

    try:
        unit_seconds = []
        for name, contender in contenders.items():
            pipes[name], theirs = multiprocessing.Pipe()
            processes.append(
                multiprocessing.get_context("fork").Process(target=_serve, args=(contender, theirs, settings))
            )
            processes[-1].start()
            take_turn(name, None)
            seconds = take_turn(name, warm_up)[0]
            if seconds < 0.5:
                seconds = take_turn(name, int(0.5 / seconds))[0]
            unit_seconds.append(seconds)
        units = max(turn, round(TURN_SECONDS / unit_seconds[0]))
        results = {name: Result() for name in contenders}
        for number in range(max(FEWEST_TURNS, round(settings.seconds / units / statistics.fmean(unit_seconds)))):
            for name in sorted(contenders, reverse=bool(number % 2)):
                seconds, results[name].peak_mib = take_turn(name, units)
                results[name].turns.append(seconds)
        return results
    finally:
        for process in processes:
            os.killpg(process.pid or 0, signal.SIGKILL)
            process.join()


def repeat(work: Callable[[], object], tick: Tick) -> None:
    while True:
        work()
        tick()


def ratio(top: Result, bottom: Result) -> str:
    """The ratio of the total times, and the quartiles of the turns' ratios."""
    low, _, high = statistics.quantiles([a / b for a, b in zip(top.turns, bottom.turns)], n=4, method="inclusive")
    return f"{top.mean / bottom.mean:.3f} ({low:.2f}-{high:.2f})"


def show(title: str, results: Mapping[str, Result], speed_up: bool = False) -> None:
    """Each contender against the first."""
    print(f"  {title}")
    baseline = next(iter(results.values()))
    for name, result in results.items():
        compared = f"speed {ratio(baseline, result)}" if speed_up else f"time {ratio(result, baseline)}"
        figures = f"{1000 * result.mean:10.2f} ms {result.peak_mib:8,.0f} MiB"
        print(f"    {name:<46}{figures}   {compared * (result is not baseline)}", flush=True)
