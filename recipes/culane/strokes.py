"""The official evaluator's IoU of lanes, to the pixel, without its full-size canvases."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.linalg import solve_banded

from .lanes import FRAME_HEIGHT, FRAME_WIDTH, Lane

THICKNESS = 30
STEPS = 50  # between two points of a lane
_t = np.arange(STEPS) / STEPS
# [4, STEPS]: a cubic's values from those at its two ends, and from its second derivatives there times length squared.
_CUBIC = np.stack([1 - _t, _t, ((1 - _t) ** 3 - (1 - _t)) / 6, (_t**3 - _t) / 6])


def _without_repeats(points: np.ndarray) -> np.ndarray:
    """`points` is contiguous and [n, 2]. A lone point stays twice, so that it is still drawn."""
    keep = np.ones(len(points), dtype=bool)
    keep[1:] = (points[1:, 0] != points[:-1, 0]) | (points[1:, 1] != points[:-1, 1])
    distinct = points.compress(keep, axis=0)
    return distinct if len(distinct) > 1 else points[:2]


def _spline(points: np.ndarray) -> np.ndarray:
    """Samples of the natural cubic spline by chord length. SciPy's CubicSpline would take as long as the drawing."""
    chords = np.diff(points, axis=0)
    lengths = np.hypot(chords[:, :1], chords[:, 1:])  # [segments, 1]
    before, after = lengths[:-1, 0], lengths[1:, 0]
    bands = np.array([before, 2 * (before + after), after])
    bends = np.zeros_like(points)  # second derivatives; zero at both ends is what makes it natural
    bends[1:-1] = solve_banded((1, 1), bands, 6 * np.diff(chords / lengths, axis=0), check_finite=False)
    weights = np.stack([points[:-1], points[1:], bends[:-1] * lengths**2, bends[1:] * lengths**2], axis=-1)
    samples = (weights.reshape(-1, 4) @ _CUBIC).reshape(-1, 2, STEPS).transpose(0, 2, 1)
    return np.concatenate([samples.reshape(-1, 2), points[-1:]])


class Stroke(NamedTuple):
    """A lane drawn on just the part of the frame that it can touch."""

    pixels: np.ndarray
    left: int
    top: int
    area: int

    @classmethod
    def of(cls, lane: Lane) -> "Stroke":
        nothing = cls(np.zeros((0, 0), np.uint8), 0, 0, 0)
        if len(lane) < 2:
            return nothing
        # The evaluator holds points as float32, both before and after its spline, which decides how ties round.
        points = _without_repeats(np.asarray(lane, np.float32).astype(np.float64))
        curve = _spline(points) if len(points) > 2 else points
        # Most samples round to the pixel of the one before, and would only draw its round end again.
        path = _without_repeats(np.rint(curve.astype(np.float32)).astype(np.int32))
        x, y, width, height = cv2.boundingRect(path)
        left, right = max(x - THICKNESS, 0), min(x + width + THICKNESS, FRAME_WIDTH)
        top, bottom = max(y - THICKNESS, 0), min(y + height + THICKNESS, FRAME_HEIGHT)
        if left >= right or top >= bottom:
            return nothing
        pixels = np.zeros((bottom - top, right - left), np.uint8)
        cv2.polylines(pixels, [path - np.array([left, top], np.int32)], False, 1, THICKNESS)
        return cls(pixels, left, top, cv2.countNonZero(pixels))

    def iou(self, other: "Stroke") -> float:
        left, top = max(self.left, other.left), max(self.top, other.top)
        mine, theirs = (stroke.pixels[top - stroke.top :, left - stroke.left :] for stroke in (self, other))
        height, width = map(min, mine.shape, theirs.shape)
        shared = np.count_nonzero(mine[:height, :width] & theirs[:height, :width])
        return shared / (self.area + other.area - shared) if shared else 0.0


def lane_ious(truth: Sequence[Lane], predicted: Sequence[Lane]) -> np.ndarray:
    """[true lanes, predicted lanes]. Two lanes that are both outside the frame have 0."""
    if not (len(truth) and len(predicted)):
        return np.zeros((len(truth), len(predicted)))
    strokes = [Stroke.of(lane) for lane in predicted]
    return np.array([[true.iou(stroke) for stroke in strokes] for true in map(Stroke.of, truth)])
