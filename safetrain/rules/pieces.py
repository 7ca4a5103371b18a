"""Autograd refuses writes to the views that `chunk`, `split` and `unbind` return. As slices, they have one meaning."""

import gc

from torch import Tensor

from . import internals


def as_slice(source: Tensor, piece: Tensor) -> Tensor:
    return source.as_strided(piece.shape, piece.stride(), piece.storage_offset())


def unlock_family(written: Tensor) -> None:
    """Turn every locked view of the same tensor into a slice. It searches the heap, so it is done once per line."""
    base: Tensor = written._base  # type: ignore[assignment]
    internals.unlock_piece(written)
    with internals.without_torch_function():
        for value in gc.get_objects():
            if issubclass(type(value), Tensor) and value._base is base and internals.is_locked_piece(value):
                if value.output_nr == 0:
                    internals.unlock_piece(value)
                else:
                    internals.swap_contents(value, as_slice(base, value))
