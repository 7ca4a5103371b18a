"""Training batches as a function of seed, epoch, rank and position, whatever the number of workers."""

import random
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset


class BatchPlan(NamedTuple):
    indices: list[int]
    seed: int


class EpochPlans:
    """A sampler of `BatchPlan`s. `arrange` turns a generator into one rank's batches of sample indices."""

    def __init__(self, arrange: Callable[[np.random.Generator], Sequence[np.ndarray]], seed: int, rank: int) -> None:
        self.arrange, self.seed, self.rank = arrange, seed, rank
        self.epoch = 0
        self.start = 0
        """Batches to leave out at the epoch's beginning, because a resumed run has seen them."""
        self._length = len(arrange(np.random.default_rng(seed)))

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[BatchPlan]:
        batches = self.arrange(np.random.default_rng([self.seed, self.epoch]))
        seeds = np.random.default_rng([self.seed, self.epoch, self.rank + 1]).integers(2**32, size=len(batches))
        remaining = islice(zip(batches, seeds), self.start, None)
        return (BatchPlan(batch.tolist(), int(seed)) for batch, seed in remaining)


class PlannedBatches(Dataset):
    """Loads a `BatchPlan` with Python's, NumPy's and torch's generators seeded by it, and then puts them back."""

    def __init__(self, samples: Dataset, collate: Callable[[list[Any]], Any]) -> None:
        self.samples, self.collate = samples, collate

    def __len__(self) -> int:
        return len(self.samples)  # type: ignore[arg-type]

    def __getitem__(self, plan: BatchPlan) -> Any:
        python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.seed(plan.seed)
        np.random.seed(plan.seed ^ 0x5EED)  # the same seed would give NumPy and torch the same Mersenne stream
        torch.default_generator.manual_seed(plan.seed)
        try:
            return self.collate([self.samples[index] for index in plan.indices])
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
            torch.set_rng_state(torch_state)
