"""The two pictures in a run's folder."""

import csv
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from PIL import Image


def _grid(panels: int, columns: int, size: tuple[float, float], title: str) -> tuple[Figure, list]:
    columns = min(columns, panels)
    rows = math.ceil(panels / columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows + 0.4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(panels)]


def plot_curves(logs: Sequence[Path], target: Path, title: str) -> None:
    """One panel for each column of the CSV `logs`, against the step."""
    curves: dict[str, dict[int, float]] = {}
    for log in logs:
        with log.open(newline="") as file:
            for row in csv.DictReader(file):
                for name, value in row.items():
                    if value and name not in ("step", "epoch") and not name.startswith("speed/"):
                        curves.setdefault(name, {})[int(row["step"])] = float(value)
    if not curves:
        return
    figure, panels = _grid(len(curves), 4, (3.6, 2.6), title)
    for axes, (name, points) in zip(panels, sorted(curves.items())):
        axes.plot(*zip(*sorted(points.items())), marker="." if len(points) < 50 else "")
        axes.set_title(name, parse_math=False, fontsize=10)
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
    figure.savefig(target)


def plot_pictures(pictures: Sequence[Image.Image], target: Path, title: str) -> None:
    aspect = pictures[0].width / pictures[0].height
    width = 6.0 if aspect > 2 else 3.0
    figure, panels = _grid(len(pictures), 2 if aspect > 2 else 4, (width, width / aspect), title)
    for axes, picture in zip(panels, pictures):
        axes.imshow(picture)
        axes.set_axis_off()
    figure.savefig(target)
