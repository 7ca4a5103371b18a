"""Finishing each batch on the device while the step before it runs."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from ..rules.internals import below_autograd

Finish = Callable[[Any, torch.device], Any]


class AheadLoader(DataLoader):
    """`finish` runs one batch ahead, in a thread and, on a GPU, in a stream of its own. It must draw nothing random."""

    def __init__(self, *args: Any, finish: Finish, device: torch.device, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.finish, self.device = finish, device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return self._ahead(super().__iter__())

    def _ahead(self, batches: Iterator[Any]) -> Iterator[Any]:
        with ThreadPoolExecutor(1, "safetrain-batches") as pool:
            pending = None
            for batch in batches:  # in this thread, since loading without workers borrows the global generators
                ready, pending = pending, pool.submit(self._finish, batch)
                if ready is not None:
                    yield self._take(ready)
            if pending is not None:
                yield self._take(pending)

    def _finish(self, batch: Any) -> Any:
        # Below autograd, these writes pass none of the guard's kernels.
        with below_autograd(), nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
            batch = self.finish(batch, self.device)
        if self._stream is not None:
            self._stream.synchronize()
        return batch

    def _take(self, future: Future[Any]) -> Any:
        batch = future.result()
        for tensor in tree_leaves(batch) if self._stream is not None else ():
            if isinstance(tensor, Tensor) and tensor.is_cuda:  # or the next batch could get its memory too early
                tensor.record_stream(torch.cuda.current_stream(self.device))
        return batch
