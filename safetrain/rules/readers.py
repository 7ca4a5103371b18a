"""Telling gradients that were looked at and dropped from gradients that were lost."""

import sys
from collections.abc import Callable

from torch import Tensor, nn

from .internals import GRAD, never_compiled
from .patches import Patches
from .sites import CORE


def notice_first_read(patches: Patches, noticed: Callable[[], None]) -> None:
    """Until `patches` closes, or until any code but safetrain's reads a parameter's `.grad`."""
    own = (str(CORE / "rules"), str(CORE / "training"))

    @never_compiled
    def read(parameter: Tensor) -> Tensor | None:
        if not sys._getframe(1).f_code.co_filename.startswith(own):
            noticed()
            patches.close()
        return GRAD.__get__(parameter)

    patches.set(nn.Parameter, "grad", property(read, GRAD.__set__, GRAD.__delete__))
