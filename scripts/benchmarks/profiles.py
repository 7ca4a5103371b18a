"""Where the time of a step goes: what bounds each row of the benchmark."""

import json
import re
import signal
import tempfile
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from . import guards, recipes
from .models import WORKLOADS
from .timing import Contender, Settings, Tick, chosen, race, repeat

# An operator's own time goes to the outermost kind that it runs under.
KINDS = {
    "loading": r"enumerate\(DataLoader\)",
    "optimizer": r"aten::_f(used|oreach)_",
    "convolution": r"aten::conv",
    "matrix products and attention": r"aten::(addmm|b?mm|baddbmm|_scaled_dot_product)",
    "normalisation": r"aten::\w*(batch|layer|group)_norm",
    "resizing and RoI pooling": r"aten::upsample|torchvision::|aten::grid_sampler",
}


class OperatorTimes:
    """torch's profiler. On a GPU, kernels' time is counted, and the rest is the time that the device stood idle."""

    def __init__(self, device: str) -> None:
        self._on_gpu, self._profiler = device == "cuda", torch.profiler.profile()
        self._profiler.start()

    def stop(self) -> Counter[str]:
        self._profiler.stop()
        seconds: Counter[str] = Counter()
        for event in self._profiler.events():
            if event.device_type == torch.autograd.DeviceType.CPU and (kind := self._kind(event)):
                seconds[kind] += (event.self_device_time_total if self._on_gpu else event.self_cpu_time_total) / 1e6
        return seconds

    def _kind(self, event: Any) -> str | None:
        kind = "other operators" if event.name.startswith("aten::") else None
        while event is not None:
            kind = next((name for name, pattern in KINDS.items() if re.match(pattern, event.name)), kind)
            event = event.cpu_parent
        return kind


class OwnerTimes:
    """Samples the stack, and charges the innermost of safetrain, Lightning, and the work that any loop has."""

    def __init__(self, device: str) -> None:
        self._seconds: Counter[str] = Counter()
        self._last = time.perf_counter()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, 0.0007, 0.0007)

    def _sample(self, _: int, frame: FrameType | None) -> None:
        now = time.perf_counter()
        self._seconds[self._owner(frame)] += now - self._last
        self._last = now

    @staticmethod
    def _owner(frame: FrameType | None) -> str:
        while frame is not None:
            module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            if function == "_engine_run_backward":
                return "backward, with DDP's averaging"
            if module == "torch.nn.parallel.distributed":
                return "DDP's forward, with its buffer broadcast"
            if module.startswith("torch.optim.sgd"):
                return "optimizer"
            if module.startswith("benchmarks") and function == "training_step":
                return "forward"
            if module.startswith(("safetrain", "lightning")):
                return module.partition(".")[0]
            frame = frame.f_back
        return "outside"

    def stop(self) -> Counter[str]:
        signal.setitimer(signal.ITIMER_REAL, 0)
        return self._seconds


def _profiled(contender: Contender, kind: Any, warm_up: int, settings: Settings, path: Path, done: Tick) -> None:
    steps, started, times = -warm_up, 0.0, None

    def tick() -> None:
        nonlocal steps, started, times
        steps += 1
        if not steps:
            times, started = kind(settings.device), time.perf_counter()
        elif times is not None and (elapsed := time.perf_counter() - started) > settings.seconds:
            path.write_text(json.dumps([steps, elapsed, times.stop()]))
            repeat(partial(time.sleep, 0.01), done)

    contender(tick)


def _show(title: str, contender: Contender, kind: Any, warm_up: int, settings: Settings) -> None:
    path = Path(tempfile.mkdtemp(), "profile.json")
    race({title: partial(_profiled, contender, kind, warm_up, settings, path)}, replace(settings, seconds=0))
    steps, elapsed, seconds = json.loads(path.read_text())
    print(f"  {title}: {1000 * elapsed / steps:,.1f} ms a step, over {steps}")
    for name, part in (*Counter(seconds).most_common(), ("the rest", elapsed - sum(seconds.values()))):
        if part / elapsed >= 0.0005:
            print(f"    {name:<44}{100 * part / elapsed:5.1f}%", flush=True)


def owners(settings: Settings) -> None:
    """Whose time a step under the mixin is, on one rank and on two."""
    for name, ranks in ("perceptron, 32 by 128", 1), ("ResNet-18, 8 at 64 px", 2), ("MobileNetV3, 16 at 128 px", 2):
        fit = partial(guards.fit, guards.Guarded, WORKLOADS[name], settings.device)
        contender = fit if ranks == 1 else partial(guards.on_two_ranks, fit)
        _show(
            f"{name}, {ranks} rank(s)", contender, OwnerTimes, 1000 if ranks == 1 else 5, replace(settings, pins=False)
        )


def operators(settings: Settings) -> None:
    """Which operators fill a step of `safetrain fit`, for each recipe."""
    for name in chosen(settings, ("edgeai_mbv3lite", *recipes.RECIPES)):
        contender = partial(recipes.fit, name, recipes.overrides_for(name, settings))
        _show(name + " (demo)" * (not settings.full_size), contender, OperatorTimes, recipes.warm_up(name), settings)
