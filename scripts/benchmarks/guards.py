"""What the guards cost: under the mixin, in the preflight, in a hand-written loop, and on two ranks."""

import itertools
import logging
import os
import socket
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import lightning
import torch
from torch import Tensor, nn
from torch.nn import functional as F

import safetrain
from safetrain.rules.doors import start_watching
from safetrain.rules.session import Session

from .models import WORKLOADS, Workload, lite, sgd
from .timing import Contender, Settings, Tick, chosen, race, repeat, show


class Stock(lightning.LightningModule):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.network, self.workload = workload.build(), workload

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss = F.cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return sgd(self)


class Guarded(safetrain.SafeTrainMixin, Stock):
    pass


def quiet_trainer(device: str, callback: lightning.Callback, ranks: int = 1, **options: Any) -> lightning.Trainer:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    quiet: Any = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(accelerator=device, devices=ranks, max_epochs=1, callbacks=[callback], **quiet, **options)


def fit(kind: type[Stock], workload: Workload, device: str, tick: Tick, ranks: int = 1, **options: Any) -> None:
    ticker = lightning.pytorch.callbacks.LambdaCallback(on_train_batch_end=lambda *_: tick())
    quiet_trainer(device, ticker, ranks, **options).fit(kind(workload), itertools.repeat(workload.batch()))


def mixin(settings: Settings) -> None:
    """A correct model under the mixin, against stock Lightning; stock runs twice, to show the noise."""
    for name in chosen(settings, WORKLOADS):
        kinds = {"stock Lightning": Stock, "stock Lightning again": Stock, "with the mixin": Guarded}
        if "ResNet-50" not in name or settings.full_size:
            contenders = {label: partial(fit, kind, WORKLOADS[name], settings.device) for label, kind in kinds.items()}
            show(name, race(contenders, settings))


def ledger(settings: Settings) -> None:
    """The mixin where it tracks each gradient, as with a loss scale or several optimizers: here, accumulation."""
    for name in chosen(settings, ("MobileNetV3, 2 at 64 px", "ResNet-18, 8 at 64 px")):
        contenders = {
            label: partial(fit, kind, WORKLOADS[name], settings.device, accumulate_grad_batches=2)
            for label, kind in {"stock Lightning": Stock, "with the mixin": Guarded}.items()
        }
        show(f"{name}, two batches to an update", race(contenders, settings, turn=2))


def repaired(settings: Settings) -> None:
    """MobileNetV3Lite with its in-place dropout, against the out-of-place twin."""
    for shape in (2, 3, 64, 64), (16, 3, 128, 128):
        contenders = {
            "twin, stock Lightning": partial(fit, Stock, lite(False, shape), settings.device),
            "repaired by the mixin": partial(fit, Guarded, lite(True, shape), settings.device),
        }
        show(f"{shape[0]} at {shape[-1]} px", race(contenders, settings))


def loop(
    workload: Workload,
    device: str,
    tick: Tick,
    around_step: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ranks: int = 1,
) -> None:
    if ranks > 1:
        torch.distributed.init_process_group("nccl" if device == "cuda" else "gloo")
        device = f"cuda:{os.environ['RANK']}" if device == "cuda" else device
    model, (inputs, labels) = workload.build().to(device), workload.batch(device)
    model = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model
    optimizer = sgd(model)
    while True:
        optimizer.zero_grad()
        with around_step():
            F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
        tick()


def under_verb(verb: str, contender: Contender, tick: Tick) -> None:
    """The session that `safetrain run` or `check` starts in a program."""
    with Session(stops=verb == "run") as session:
        session.audits_every_step = verb == "check"
        start_watching(session)
        contender(tick)


def verbs(settings: Settings) -> None:
    """`run` and `check` on a hand-written loop, beside PyTorch's own two tools."""
    names = "perceptron, 32 by 128", "MobileNetV3, 2 at 64 px", "MobileNetV3, 16 at 128 px", "ResNet-50, 8 at 224 px"
    for name in chosen(settings, names):
        plain = partial(loop, WORKLOADS[name], settings.device)
        mutation = torch.autograd.graph.allow_mutation_on_saved_tensors
        contenders = {
            "plain": plain,
            "run": partial(under_verb, "run", plain),
            "allow_mutation_on_saved_tensors": partial(plain, around_step=mutation),
            "check": partial(under_verb, "check", plain),
            "detect_anomaly": partial(plain, around_step=partial(torch.autograd.set_detect_anomaly, True)),
        }
        # A step of seconds has few turns, and a target of 2% needs many.
        results = race(contenders, replace(settings, seconds=settings.seconds * (4 if "ResNet-50" in name else 1)))
        show(name, results)
        _, run, allowing, check, anomaly = (result.mean - results["plain"].mean for result in results.values())
        print(f"    run adds {run / allowing:.2f} of what the one adds, and check {check / anomaly:.2f} of the other")


def memory(settings: Settings) -> None:
    """The peak memory of `run` as the steps add up."""
    contender = partial(under_verb, "run", partial(loop, WORKLOADS["perceptron, 32 by 128"], settings.device))
    for steps in 100, 10_000:
        (result,) = race({"run": contender}, replace(settings, seconds=0), steps).values()
        print(f"  after {steps:>6,} steps: {result.peak_mib:.1f} MiB")


def _preflights(workload: Workload, device: str, tick: Tick) -> None:
    model, batch = workload.build().to(device), workload.batch(device)
    repeat(lambda: safetrain.preflight(model, batch, lambda net, pair: F.cross_entropy(net(pair[0]), pair[1])), tick)


def _mixins_preflights(workload: Workload, device: str, tick: Tick) -> None:
    from safetrain.training.preflight import Inspection, run_preflight

    def rehearse(trainer: Any, module: Any) -> None:
        updates = module._guard._steps.updates
        repeat(lambda: run_preflight(trainer, Inspection(trainer, updates), [], workload.batch), tick)

    quiet_trainer(device, lightning.pytorch.callbacks.LambdaCallback(on_fit_start=rehearse)).fit(Guarded(workload), [])


def preflight(settings: Settings) -> None:
    """One phase of the preflight, against one training step."""
    for name in "MobileNetV3, 2 at 64 px", "MobileNetV3, 16 at 128 px", "ViT-Tiny, 4 at 96 px":
        arguments = WORKLOADS[name], settings.device
        contenders = {
            "a step": partial(fit, Stock, *arguments),
            "the mixin's preflight": partial(_mixins_preflights, *arguments),
            "safetrain.preflight": partial(_preflights, *arguments),
        }
        show(name, race(contenders, settings))


def on_two_ranks(contender: Callable[..., None], tick: Tick) -> None:
    """The second rank keeps pace with the first through their collectives."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    rank = int(os.fork() == 0)
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank)
    )
    contender((lambda: None) if rank else tick, ranks=2)


def ranks(settings: Settings) -> None:
    """Two ranks, against a plain DDP loop; on GPUs it needs two."""
    for name in "ResNet-18, 8 at 64 px", "MobileNetV3, 16 at 128 px":
        arguments = WORKLOADS[name], settings.device
        plain = partial(on_two_ranks, partial(loop, *arguments))
        contenders = {
            "plain DDP": plain,
            "stock Lightning": partial(on_two_ranks, partial(fit, Stock, *arguments)),
            "with the mixin": partial(on_two_ranks, partial(fit, Guarded, *arguments)),
            "run": partial(under_verb, "run", plain),
        }
        show(name, race(contenders, replace(settings, pins=False)))
