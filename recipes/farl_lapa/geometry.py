"""Five-point alignment and the tanh warp. Points are (x, y), with integers at pixel centres.

An alignment is a [2, 3] matrix from the photo to the aligned square. The warp then keeps the middle of that square
as it is and squeezes the whole plane around it into the rest, so that no hair is ever cropped.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

# Where the pupils, the nose tip and the mouth corners go in a square of side 512.
TARGETS = np.array([(196, 226), (316, 226), (256, 286), (220, 360.4), (292, 360.4)])
BAND_PIXELS = 2**20  # a photo is labelled in bands, because its logits take 44 bytes for each pixel


def similarity(factor: complex, offset: complex) -> np.ndarray:
    """The matrix of z -> factor * z + offset, where z = x + iy."""
    return np.array([[factor.real, -factor.imag, offset.real], [factor.imag, factor.real, offset.imag]])


@dataclass(frozen=True)
class TanhWarp:
    size: int = 512
    factor: float = 0.8
    """The share of each half-axis that is squeezed."""

    def align(self, points: np.ndarray) -> np.ndarray:
        """The least-squares similarity, without reflection, from five `points` [5, 2] to their targets."""
        source, target = points @ (1, 1j), TARGETS @ (1, 1j) * (self.size - 1) / 512
        centred = source - source.mean()
        factor = np.vdot(centred, target - target.mean()) / np.vdot(centred, centred)
        return similarity(factor, target.mean() - factor * source.mean())

    def _bend(self, coordinates: Tensor, inverse: bool) -> Tensor:
        """Aligned coordinates to warped ones, or back."""
        unit = coordinates / (self.size / 2) - 1
        straight = unit.clamp(self.factor - 1, 1 - self.factor)
        excess = (unit - straight) / self.factor
        bent = excess.clamp(-0.999, 0.999).atanh() if inverse else excess.tanh()
        return (straight + self.factor * bent + 1) * (self.size / 2)

    @cached_property
    def _aligned_axis(self) -> Tensor:
        return self._bend(torch.arange(self.size, dtype=torch.float64), inverse=True).float()

    def photo_points(self, alignment: np.ndarray) -> Tensor:
        """[size, size, 2]: where each warped pixel lies in the photo."""
        return _transform(cv2.invertAffineTransform(alignment), self._aligned_axis, self._aligned_axis)

    def warped_points(self, alignment: np.ndarray, columns: Tensor, rows: Tensor) -> Tensor:
        """[rows, columns, 2]: where those pixels of the photo lie in the warped square."""
        return self._bend(_transform(alignment, columns, rows), inverse=False)

    def restore_labels(self, logits: Tensor, alignment: np.ndarray, height: int, width: int) -> Tensor:
        """Warped `logits` [classes, size, size] to the photo's uint8 labels [height, width]."""
        logits = logits[None].float()
        columns, rows = (torch.arange(length, dtype=torch.float32, device=logits.device) for length in (width, height))
        bands = []
        for band in rows.split(max(1, BAND_PIXELS // width)):
            grid = self.warped_points(alignment, columns, band) * (2 / (self.size - 1)) - 1
            sampled = F.grid_sample(logits, grid[None], align_corners=True)[0]
            bands.append(sampled.max(0).indices.byte())  # on a CPU, `argmax` is much slower along this axis
        return torch.cat(bands)


def sample(array: np.ndarray, points: Tensor, *, nearest: bool = False) -> np.ndarray:
    """`array` [H, W, ...] at `points` [h, w, 2], and 0 outside it."""
    interpolation = cv2.INTER_NEAREST if nearest else cv2.INTER_LINEAR
    return cv2.remap(array, points.numpy(), None, interpolation)


def _transform(matrix: np.ndarray, columns: Tensor, rows: Tensor) -> Tensor:
    # Not a matrix product, which autocast would round to 8 bits.
    return torch.stack([a * columns + (b * rows + c)[:, None] for a, b, c in matrix.tolist()], dim=-1)
