"""Time and memory of indexing ImageNet-sized class folders, and the loader's memory over an epoch.

Each class folder holds 1,280 hard links to one tiny image, so the files cost no disk space. Each size is measured
in a process of its own. Memory is what the processes hold privately, which shows pages that a fork has had to copy.
"""

import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from PIL import Image

from .timing import Settings

PER_CLASS = 1280
BATCH_SIZE = 256


class NoAugmentation:
    def for_pictures(self, size: int) -> Callable[[Image.Image], Image.Image]:
        return lambda picture: picture

    def erase(self, images: object) -> None:
        pass


def write_folders(root: Path, names: int) -> None:
    for number in range(names // PER_CLASS):
        wnid = f"n{number:08}"
        for split in ("train", "val"):
            (root / split / wnid).mkdir(parents=True)
        Image.new("RGB", (8, 8)).save(source := root / "val" / wnid / "source.JPEG")
        for image in range(PER_CLASS):
            (root / "train" / wnid / f"{wnid}_{image * 37}.JPEG").hardlink_to(source)


def megabytes(file: str, field: str, pid: int | str | None = "self") -> float:
    match = re.search(rf"{field}:\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text())
    assert match is not None
    return int(match[1]) / 1024


def measure(root: Path) -> None:
    from safetrain.recipes.imagenet.data import ImageNetData

    data = ImageNetData(root=str(root), batch_size=BATCH_SIZE, num_workers=2, augmentation=NoAugmentation())
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
    before, started, cpu_started = megabytes("status", "VmRSS"), time.perf_counter(), time.process_time()
    loader = data.train_dataloader()
    print(
        f"  indexing: {time.perf_counter() - started:.2f} s ({time.process_time() - cpu_started:.2f} s of CPU), "
        f"peak {megabytes('status', 'VmHWM') - before:.0f} MB above the {before:.0f} MB of the imports",
        flush=True,
    )
    marks = {len(loader) * tenth // 10: tenth for tenth in (1, 5, 10)}
    for number, _ in enumerate(loader, 1):
        if number in marks:
            pids = ["self", *(worker.pid for worker in multiprocessing.active_children())]
            main, *others = (megabytes("smaps_rollup", "Private_Dirty", pid) for pid in pids)
            each = ", ".join(f"{size:.1f}" for size in others)
            print(f"  {marks[number] * 10:>3}% of an epoch: main process {main:.1f} MB, workers {each} MB", flush=True)


def indexing(settings: Settings) -> None:
    """Indexing ImageNet-sized class folders, and the loader's memory over an epoch."""
    for names in 128_000, 1_280_000:
        with tempfile.TemporaryDirectory() as folder:
            write_folders(Path(folder), names)
            print(f"  {names:,} names", flush=True)
            process = multiprocessing.get_context("fork").Process(target=measure, args=(Path(folder),))
            process.start()
            process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
