"""The recipes through `safetrain fit`, against plain loops."""

import itertools
import os
import shutil
import tempfile
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import timm.data
import torch
import torchvision
from PIL import Image
from safetrain.recipes.edgeai_mbv3lite.network import mobilenetv3_lite
from torch.nn import functional as F
from torchvision import transforms

from safetrain.cli.compose import compose
from safetrain.cli.main import main
from safetrain.cli.schema import build
from safetrain.training.allocator import keep_freed_memory

from . import culane, htc
from .guards import quiet_trainer
from .timing import Contender, Settings, Tick, chosen, race, repeat, show

# Each recipe's baseline module, and what its full size needs on generated data.
RECIPES = {
    "cream_supernet": ("cream", ["data.hold_out_every=20"]),
    "cream_retrain": ("cream", []),
    "farl_lapa": ("farl_lapa", ["task.pretrained=random"]),
    "resa_culane": ("culane", ["task.pretrained=random"]),
    "scnn_culane": ("culane", ["task.pretrained=random"]),
    "htc_coco": ("htc", ["task.pretrained=random", "model.num_classes=3", "model.backbone.frozen=false"]),
    "htc_cbv2_coco": ("htc", ["task.pretrained=random", "model.num_classes=3"]),
}
SMALL_BATCHES = {"cream_supernet": 16, "cream_retrain": 16, "htc_coco": 1, "htc_cbv2_coco": 1, "edgeai_mbv3lite": 8}


class Ticker(lightning.Callback):
    tick: Any = None

    def on_train_batch_end(self, *args: Any) -> None:
        Ticker.tick()


def fit(name: str, overrides: list[str], tick: Tick) -> None:
    """The command line itself, with its logs, progress bar, guard and checkpoints, but no validation."""
    Ticker.tick = tick
    endless = ["trainer.max_steps=1000000", "trainer.max_epochs=-1", "trainer.limit_val_batches=0"]
    ticker = f"trainer.callbacks=[{{_target_:{__name__}.Ticker}}]"
    main(["fit", "--config-name", name, *overrides, *endless, ticker, f"output_dir={tempfile.mkdtemp()}"])


def _fits(name: str, overrides: list[str], settings: Settings) -> dict[str, Contender]:
    """On a GPU also with the options that are not yet defaults, for the recipes whose shapes and paths are fixed."""
    fits: dict[str, Contender] = {"safetrain fit": partial(fit, name, overrides)}
    if settings.device == "cuda" and not name.startswith(("htc", "cream_supernet")):
        extra = ["data.on_device=true"] * (name == "edgeai_mbv3lite")
        for options in filter(None, [extra, [*extra, "task.compile=true"], [*extra, "task.compile=cuda_graphs"]]):
            fits[" ".join(options)] = partial(fit, name, [*overrides, *options])
    return fits


def write_photographs(root: Path, count: int) -> None:
    """JPEGs of ImageNet's usual size, 500 by 375 and about 100 KB, with a photograph's falling spectrum."""
    rng = np.random.default_rng(0)
    for split, kind in itertools.product(("train", "val"), "ab"):
        (root / split / kind).mkdir(parents=True)
    for number in range(count):
        path = root / "train" / "ab"[number % 2] / f"{number}.JPEG"
        if number >= 64:
            path.hardlink_to(path.with_stem(str(number % 64)))
            continue
        octaves = [
            Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)) for side in (4, 16, 64, 256)
        ]
        layers = [np.asarray(octave.resize((500, 375), Image.Resampling.BICUBIC)) for octave in octaves]
        Image.fromarray(np.average(layers, 0, (4, 3, 2, 2)).astype(np.uint8)).save(path, quality=95)
        shutil.copy(path, root / "val" / "ab"[number % 2])


def reported_loop(root: Path, batch_size: int, workers: int, tick: Tick) -> None:
    """Pillow, float32 and the default layout."""
    steps = [transforms.RandomResizedCrop(224, (0.2, 1)), transforms.RandomHorizontalFlip(), transforms.AutoAugment()]
    normalise = transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
    transform = transforms.Compose([*steps, transforms.ToTensor(), normalise, transforms.RandomErasing(0.2)])
    images = torchvision.datasets.ImageFolder(root / "train", transform)
    loader = torch.utils.data.DataLoader(images, batch_size, shuffle=True, num_workers=workers)
    _train(mobilenetv3_lite(), loader, False, tick)


def timm_loop(root: Path, batch_size: int, workers: int, tick: Tick) -> None:
    """timm's prefetching loader, with AMP and channels-last."""
    options = {"scale": (0.2, 1.0), "auto_augment": "original", "re_prob": 0.2, "color_jitter": None}
    images = timm.data.create_dataset("", str(root / "train"))
    loader = timm.data.create_loader(images, 224, batch_size, True, num_workers=workers, pin_memory=True, **options)
    torch.backends.cudnn.benchmark = True
    _train(mobilenetv3_lite().to("cuda", memory_format=torch.channels_last), loader, True, tick)


def _train(network: torch.nn.Module, loader: Any, tuned: bool, tick: Tick) -> None:
    optimizer = torch.optim.SGD(network.parameters(), 1e-4, momentum=0.9, weight_decay=4e-5)
    for images, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        with torch.autocast(images.device.type, torch.bfloat16, enabled=tuned):
            loss = F.cross_entropy(network(images.to(memory_format=torch.channels_last) if tuned else images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tick()


def _keeping_memory(contender: Contender, tick: Tick) -> None:
    keep_freed_memory()
    contender(tick)


def imagenet(settings: Settings) -> None:
    """edgeai_mbv3lite from JPEG files to updated weights, against the reported loop, or on a GPU timm's."""
    on_gpu = settings.device == "cuda"
    root, workers = Path(tempfile.mkdtemp()), ((os.cpu_count() or 2) - 1) * on_gpu
    write_photographs(root, 200_000 if on_gpu else 4096)
    for batch_size in (512,) if on_gpu else (8, 64):
        overrides = [f"data.root={root}", f"data.batch_size={batch_size}", f"data.num_workers={workers}"]
        overrides += [f"trainer.accelerator={settings.device}", *["trainer.precision=bf16-mixed"] * on_gpu]
        baseline = partial(timm_loop if on_gpu else reported_loop, root, batch_size, workers)
        contenders = {
            "baseline": baseline,
            **({} if on_gpu else {"baseline, with our allocator setting": partial(_keeping_memory, baseline)}),
            **_fits("edgeai_mbv3lite", overrides, settings),
        }
        # A long turn, or the batches that workers load during the other's turn would come for free.
        show(
            f"batches of {batch_size}",
            race(contenders, replace(settings, keeps_memory=False), 1, turn=max(1, 10 * workers)),
            speed_up=True,
        )


def _components(name: str, overrides: list[str]) -> tuple[Any, Any]:
    config = compose(name, overrides)
    return build(config, "task"), build(config, "data")


def _batches(data: Any, loader: Any, device: str) -> Any:
    for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
        yield data.on_after_batch_transfer(data.transfer_batch_to_device(batch, torch.device(device), 0), 0)


def plain_loop(name: str, overrides: list[str], device: str, tick: Tick) -> None:
    """The recipe's own loader, and an eager step over the same network."""
    task, data = _components(name, overrides)
    step = import_module(f".{RECIPES[name][0]}", __package__).plain_step(task, torch.device(device))
    for batch in _batches(data, data.train_dataloader(), device):
        step(batch)
        tick()


def overrides_for(name: str, settings: Settings) -> list[str]:
    overrides = [f"trainer.accelerator={settings.device}", *["task.distillation_epoch=0"] * (name == "cream_supernet")]
    if not settings.full_size:
        return overrides
    root = Path(tempfile.mkdtemp())
    build(compose(name, ["demo=false"]), "data").write_demo(root)
    overrides += [f"data.root={root}", *RECIPES.get(name, ("", []))[1]]
    if settings.device == "cpu":
        overrides += ["data.num_workers=0", f"data.batch_size={SMALL_BATCHES.get(name, 2)}"]
    return overrides + ["trainer.precision=16-mixed"] * (settings.device == "cuda" and name == "scnn_culane")


def warm_up(name: str) -> int:
    """The first two steps are audited, and the supernet's board must fill."""
    return 15 if name == "cream_supernet" else 2


def others(settings: Settings) -> None:
    """Each other recipe through `safetrain fit`, against a plain eager loop."""
    for name in chosen(settings, RECIPES):
        overrides = overrides_for(name, settings)
        contenders = {
            "plain loop": partial(plain_loop, name, overrides, settings.device),
            **_fits(name, overrides, settings),
        }
        show(
            name + " (demo)" * (not settings.full_size),
            race(contenders, replace(settings, keeps_memory=False), warm_up(name)),
            speed_up=True,
        )


def metrics(settings: Settings) -> None:
    """Lane F1 against full canvases, and COCO AP against pycocotools."""
    for title, (ours, plain) in {
        "lane F1, 100 frames": culane.metric_pair(),
        "COCO AP, 200 images": htc.metric_pair(200),
    }.items():
        contenders = {"baseline": partial(repeat, plain), "safetrain": partial(repeat, ours)}
        show(title, race(contenders, settings, 1), speed_up=True)


def _load(name: str, overrides: list[str], tick: Tick) -> None:
    _, data = _components(name, overrides)
    for _ in itertools.chain.from_iterable(itertools.repeat(data.train_dataloader())):
        tick()


def _evaluate(verb: str, name: str, overrides: list[str], device: str, tick: Tick) -> None:
    task, data = _components(name, overrides)
    task.output_dir = Path(tempfile.mkdtemp())
    ticker = lightning.pytorch.callbacks.LambdaCallback(on_validation_batch_end=lambda *_: tick())
    ticker.on_predict_batch_end = lambda *_: tick()  # type: ignore[method-assign]
    trainer = quiet_trainer(device, ticker)
    while True:
        getattr(trainer, verb)(task, datamodule=data)


def parts(settings: Settings) -> None:
    """A batch of each recipe's loader, validation and prediction, against its training step."""
    for name in chosen(settings, ("edgeai_mbv3lite", *RECIPES)):
        overrides = overrides_for(name, settings)
        contenders = {
            "a step, with its loading": partial(fit, name, overrides),
            "loading": partial(_load, name, overrides),
            **{verb: partial(_evaluate, verb, name, overrides, settings.device) for verb in ("validate", "predict")},
        }
        show(name + " (demo)" * (not settings.full_size), race(contenders, settings))
