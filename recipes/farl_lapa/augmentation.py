"""The published training augmentation. Lengths are shares of the warped square's side."""

import cmath
import random
from dataclasses import dataclass

import cv2
import numpy as np

from .geometry import similarity


@dataclass(frozen=True)
class Augmentation:
    angle_sd: float = 0.314
    scale_sd: float = 0.1
    max_shift: float = 0.01
    grey_probability: float = 0.1
    gammas: tuple[float, ...] = (0.5, 1.0, 2.0)
    max_blur: float = 0.01

    def jitter(self, alignment: np.ndarray, size: int) -> np.ndarray:
        """`alignment`, followed by a rotation and scaling about the square's centre and a shift."""
        factor = cmath.rect(random.normalvariate(1, self.scale_sd), random.normalvariate(0, self.angle_sd))
        shift = complex(random.uniform(-1, 1), random.uniform(-1, 1)) * self.max_shift * size
        centre = (size - 1) / 2 * (1 + 1j)
        return similarity(factor, centre - factor * centre + shift) @ np.vstack([alignment, (0, 0, 1)])

    def degrade(self, image: np.ndarray) -> np.ndarray:
        """Grey, gamma and blur, on a warped float32 image [size, size, 3] in 0..1."""
        if random.random() < self.grey_probability:
            image = cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        image = image.clip(0, 1) ** random.choice(self.gammas)
        side = int(len(image) * self.max_blur * random.random())
        return cv2.blur(image, (side, side)) if side >= 2 else image
